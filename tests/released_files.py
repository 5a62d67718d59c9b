"""Released models as their authors' source defines them, in plain 3D operations.

Each weight is drawn when it is first used, under the family's name for it. So one pass gives both a file's tensors
and the answer that importing them must reproduce.
"""

import math
import pickle

import torch
from torch.nn import functional
from torchvision.ops import roi_align

STEM, LATERAL = "stem", "lateral"


def caffe2_name(path, stage, block, layer, last_block):
    t = "t_" * path
    if layer == STEM:
        return f"{t}conv1", f"{t}res_conv1_bn"
    if layer == LATERAL:
        conv = "t_pool1_subsample" if stage == 1 else f"t_res{stage}_{last_block}_branch2c_bn_subsample"
    elif layer in ("theta", "phi", "g", "out"):
        return f"nonlocal_conv{stage}_{block}_{layer}", f"nonlocal_conv{stage}_{block}_bn"
    else:
        conv = f"{t}res{stage}_{block}_branch{'1' if layer == 'shortcut' else '2' + layer}"
    return conv, f"{conv}_bn"


def pyslowfast_name(path, stage, block, layer, last_block):
    if layer == STEM:
        return f"s1.pathway{path}_stem.conv", f"s1.pathway{path}_stem.bn"
    if layer == LATERAL:
        return f"s{stage}_fuse.conv_f2s", f"s{stage}_fuse.bn"
    if layer in ("theta", "phi", "g", "out"):
        return f"s{stage}.pathway0_nonlocal{block}.conv_{layer}", f"s{stage}.pathway0_nonlocal{block}.bn"
    conv = f"s{stage}.pathway{path}_res{block}.{'branch1' if layer == 'shortcut' else 'branch2.' + layer}"
    return conv, f"{conv}_bn"


def pytorchvideo_name(path, stage, block, layer, last_block):
    top = f"model.blocks.{stage - 1}.multipathway_"
    if layer == LATERAL:
        return f"{top}fusion.conv_fast_to_slow", f"{top}fusion.norm"
    inner = {STEM: "{}", "shortcut": f"res_blocks.{block}.branch1_{{}}"}.get(
        layer, f"res_blocks.{block}.branch2.{{}}_{layer}"
    )
    return tuple(f"{top}blocks.{path}.{inner.format(kind)}" for kind in ("conv", "norm"))


def alphaction_name(path, stage, block, layer, last_block):
    top = f"backbone.{('slow', 'fast')[path]}"
    if layer == STEM:
        return f"{top}.conv1", f"{top}.bn1"
    if layer == LATERAL:
        return f"backbone.fast.Tconv{stage}.conv", None
    inner = layer if layer == "shortcut" else f"btnk.conv{'abc'.index(layer) + 1}"
    return tuple(f"{top}.res_nl{stage - 1}.res_{block}.{inner}.{kind}" for kind in ("conv", "bn"))


class Released:
    def __init__(self, family, depth=50, non_local=False, merged_norms=False, alpha=4):
        self.family, self.non_local, self.merged_norms = family, non_local, merged_norms
        self.alpha = alpha
        self.blocks, self.tensors = (3, 4, 6 if depth == 50 else 23, 3), {}
        self.generator = torch.Generator().manual_seed(0)

    def save(self, path, **entries):
        if self.family == "caffe2":
            blobs = {name: one.numpy() for name, one in self.tensors.items()}
            extras = {"lr": torch.ones(()).numpy(), "model_iter": 5, "conv1_w_momentum": blobs["conv1_w"]}
            path.write_bytes(pickle.dumps({"blobs": blobs | extras}, protocol=2))
        elif self.family == "alphaction":
            state = {f"module.{name}": one for name, one in self.tensors.items()}
            torch.save({"model": state, "iteration": 7}, path, _use_new_zipfile_serialization=False)
        else:
            torch.save({"model_state": self.tensors, "epoch": 3, **entries}, path)
        return path

    def tensor(self, name, *shape, centre=0.0, spread=0.1):
        if name not in self.tensors:
            self.tensors[name] = centre + spread * torch.randn(shape, generator=self.generator)
        return self.tensors[name]

    def part(self, layer, kind):
        caffe2 = {"weight": "w", "bias": "b", "scale": "s", "running_mean": "rm", "running_var": "riv"}
        return f"{layer}_{caffe2[kind]}" if self.family == "caffe2" else f"{layer}.{kind.replace('scale', 'weight')}"

    def linear(self, name, x, outputs, as_conv=True):
        weight = self.tensor(
            self.part(name, "weight"), outputs, x.shape[-1], *[1] * 3 * as_conv, spread=x.shape[-1] ** -0.5
        )
        return x @ weight.flatten(1).T + self.tensor(self.part(name, "bias"), outputs)

    def conv(self, x, place, outputs, kernel, stride=1, dilation=1, bias=False, norm=True):
        conv, norm_name = globals()[f"{self.family}_name"](*place, self.blocks[place[1] - 2] - 1)
        weight = self.tensor(
            self.part(conv, "weight"), outputs, x.shape[1], *kernel, spread=(x.shape[1] * math.prod(kernel)) ** -0.5
        )
        dilations = (1, dilation, dilation)
        padding = [side // 2 * step for side, step in zip(kernel, dilations, strict=True)]
        x = functional.conv3d(
            x, weight, self.tensor(self.part(conv, "bias"), outputs) if bias else None, stride, padding, dilations
        )
        if not norm:
            return x
        residual = 0.4 if self.blocks[2] == 6 else 0.1  # so that the features of a deep network do not explode
        scale = self.tensor(self.part(norm_name, "scale"), outputs, centre=residual if place[3] in ("c", "out") else 1)
        shift = self.tensor(self.part(norm_name, "bias"), outputs)
        if self.merged_norms:
            return x * scale.view(-1, 1, 1, 1) + shift.view(-1, 1, 1, 1)
        mean = self.tensor(self.part(norm_name, "running_mean"), outputs)
        variance = self.tensor(self.part(norm_name, "running_var"), outputs, centre=1)
        return functional.batch_norm(x, mean, variance, scale, shift)

    def stem(self, x, path, span):
        x = self.conv(x, (path, 1, 0, STEM), (64, 8)[path], (span, 7, 7), (1, 2, 2)).relu()
        padding = int(self.family != "alphaction")
        return functional.max_pool3d(x, (1, 3, 3), (1, 2, 2), (0, padding, padding))

    def stage(self, x, path, stage, span_of, non_local=lambda x, stage, block: x):
        inner = (64, 8)[path] << stage - 2
        for block in range(self.blocks[stage - 2]):
            stride = (1, 2, 2) if block == 0 and stage in (3, 4) else 1
            y = self.conv(x, (path, stage, block, "a"), inner, (span_of(block), 1, 1)).relu()
            y = self.conv(y, (path, stage, block, "b"), inner, (1, 3, 3), stride, 2 if stage == 5 else 1).relu()
            y = self.conv(y, (path, stage, block, "c"), 4 * inner, (1, 1, 1))
            x = (
                y + (x if block else self.conv(x, (path, stage, block, "shortcut"), 4 * inner, (1, 1, 1), stride))
            ).relu()
            x = non_local(x, stage, block)
        return x

    def attend(self, x, stage, block, softmax):
        def project(source, layer):
            return self.conv(
                source, (0, stage, block, layer), x.shape[1] // 2, (1, 1, 1), bias=True, norm=False
            ).flatten(2)

        pooled = functional.max_pool3d(x, (1 if softmax else 2, 2, 2))
        affinity = project(x, "theta").mT @ project(pooled, "phi")
        weights = (affinity / math.sqrt(x.shape[1] // 2)).softmax(2) if softmax else affinity / affinity.shape[2]
        mixed = (project(pooled, "g") @ weights.mT).unflatten(2, x.shape[2:])
        return x + self.conv(mixed, (0, stage, block, "out"), x.shape[1], (1, 1, 1), bias=True)

    def i3d(self, clip):
        def non_local(x, stage, block):
            if stage == 3 and block in (1, 3):
                return torch.cat([self.attend(group, 3, block, True) for group in x.split(4, dim=2)], dim=2)
            return self.attend(x, 4, block, True) if stage == 4 and block in (1, 3, 5) else x

        x = self.stage(self.stem(((clip / 255 - 0.45) / 0.225).permute(0, 4, 1, 2, 3), 0, 5), 0, 2, lambda block: 3)
        x = functional.max_pool3d(x, (2, 1, 1))
        for stage, spans in ((3, (3, 1, 3, 1)), (4, (3, 1, 3, 1, 3, 1)), (5, (1, 3, 1))):
            x = self.stage(x, 0, stage, spans.__getitem__, non_local)
        return x.mean(2)

    def slowfast(self, clip):
        """`clip` has every frame, and the fast path takes one in two."""
        alphaction, halved = self.family == "alphaction", self.non_local

        def non_local(x, stage, block):
            return self.attend(x, 4, block, False) if halved and stage == 4 and block in (6, 13, 20) else x

        mean, std = (torch.tensor([122.7717, 115.9465, 102.9801]), 57.375) if alphaction else (0.45 * 255, 0.225 * 255)
        x = ((clip - mean) / std).permute(0, 4, 1, 2, 3)
        fast = x[:, :, ::2]
        spread = torch.linspace(0, fast.shape[2] - 1, fast.shape[2] // self.alpha).long()
        slow = x[:, :, self.alpha - 1 :: 2 * self.alpha] if alphaction else fast[:, :, spread]
        slow, fast = self.stem(slow, 0, 1), self.stem(fast, 1, 5)
        for stage in (2, 3, 4, 5):
            kernel = (5 if alphaction or self.blocks[2] == 23 or self.alpha == 8 else 7, 1, 1)
            across = self.conv(
                fast,
                (1, stage - 1, 0, LATERAL),
                2 * fast.shape[1],
                kernel,
                (self.alpha, 1, 1),
                bias=alphaction,
                norm=not alphaction,
            )
            slow = torch.cat([slow, across if alphaction else across.relu()], dim=1)
            temporal = {2: 0, 3: 0, 4: 6 if halved else 23, 5: 3}[stage]
            slow = self.stage(slow, 0, stage, lambda block, temporal=temporal: 3 if block < temporal else 1, non_local)
            fast = self.stage(fast, 1, stage, lambda block: 1 if halved and block >= 6 else 3)
        return torch.cat([slow.mean(2), fast.mean(2)], dim=1)

    def read(self, names, query, rows, outputs, times=(0, 0)):
        """One person's attention over rows, through layers with these four names."""
        width = len(query)
        keys, values = (self.linear(name, rows, width) + time for name, time in zip(names[1:3], times, strict=True))
        read = (keys @ self.linear(names[0], query, width) / math.sqrt(width)).softmax(0) @ values
        return self.linear(names[3], functional.layer_norm(read, [width]).relu(), outputs)

    def lfb_head(self, people, bank):
        rows, joined = self.linear("lfb_1x1", bank, 32), []
        for person, query in zip(people, self.linear("box_pooled_fbonl_reduc", people, 32), strict=True):
            for layer in range(2):
                query = query + self.read(
                    [f"lfb_nl{layer}_{part}" for part in ("theta", "phi", "g", "out")], query, rows, 32
                )
            joined.append(torch.cat([person, query]))
        return self.linear("pred", torch.stack(joined), 80, as_conv=False)

    def aia_head(self, people, memory, structure="dense"):
        """`memory` is (61, 5, width), with these people in its middle second. There are no objects."""
        top, width = "roi_heads.action.feature_extractor.", 32
        ia = f"{top}ia_structure."
        keys = self.linear(f"{ia}person_key_dim_reduce", people, width)
        rows = {
            "O": self.linear(f"{ia}object_dim_reduce", torch.zeros(5, people.shape[1]), width),
            "M": self.linear(f"{ia}mem_dim_reduce", memory.flatten(0, 1), width),
        }
        queries, history = self.linear(f"{ia}person_dim_reduce", people, width), []
        first_queries, parallel = queries, structure == "parallel"
        for place, kind in enumerate("POMPOM"):
            last = place >= (3 if parallel else 5)
            if parallel:
                keys, queries = (history[0], history[place - 3]) if place >= 3 else (keys, first_queries)
            elif structure == "serial" and place:
                keys = queries
            elif place >= 2:
                mix = self.tensor(f"{ia}dense_params.{place}", place, width, 1, 1, 1, spread=1).flatten(1).softmax(0)
                keys = queries = sum(share * earlier for share, earlier in zip(mix, history, strict=True))
            rows["P"] = functional.pad(keys, (0, 0, 0, 25 - len(people)))
            block, outputs, times = (
                f"{ia}{kind}_block_{place // 3 + 1}.",
                people.shape[1] if last else width,
                (0, 0),
            )
            if kind == "M":
                tables = (
                    self.tensor(f"{block}temporal_position_{one}", 61, 1, width, 1, 1, 1, spread=1) for one in "kv"
                )
                times = [table.view(61, width).repeat_interleave(5, dim=0) for table in tables]
            names = [block + part for part in ("query", "key", "value", "out")]
            read = torch.stack([self.read(names, query, rows[kind], outputs, times) for query in queries])
            history.append(queries := read + (self.linear(f"{block}shortcut", queries, outputs) if last else queries))
        added = sum(history[3:]) if parallel else queries
        hidden = self.linear(f"{top}fc1", people + added, 48, as_conv=False).relu()
        hidden = self.linear(f"{top}fc2", hidden, 48, as_conv=False).relu()
        return self.linear("roi_heads.action.predictor.cls_score", hidden, 80, as_conv=False)


def pooled(maps, boxes):
    return roi_align(maps, [boxes], 7, 1 / 16, aligned=False).amax((2, 3))
