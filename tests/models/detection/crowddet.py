"""A file in the layout of CrowdDet's releases, and what its network computes, written from its description."""

import math

import torch
import torchvision
from torch import nn
from torch.nn import functional
from torchvision.ops import nms, roi_align


def random_resnet(resnet):
    """Random, with norms that do something, and activations that stay near 1."""
    for name, tensor in resnet.state_dict().items():
        if tensor.ndim == 1:
            low, high = (0.3, 0.7) if name.endswith("weight") else (0.5, 1.5) if name.endswith("var") else (-0.2, 0.2)
            tensor.uniform_(low, high)
    return resnet.eval()


class CrowdDet:
    def __init__(self, kind):
        torch.manual_seed(0)
        self.resnet = random_resnet(torchvision.models.resnet50())
        layers = {
            "RPN.rpn_conv": nn.Conv2d(256, 256, 3, padding=1),
            "RPN.rpn_cls_score": nn.Conv2d(256, 6, 1),
            "RPN.rpn_bbox_offsets": nn.Conv2d(256, 12, 1),
            "RCNN.fc1": nn.Linear(256 * 49, 1024),
            "RCNN.fc2": nn.Linear(1024, 1024),
        }
        for level, width in enumerate([2048, 1024, 512, 256]):
            layers[f"FPN.lateral_convs.{level}"] = nn.Conv2d(width, 256, 1)
            layers[f"FPN.output_convs.{level}"] = nn.Conv2d(256, 256, 3, padding=1)
        self.heads = ["pred_{}"] if kind == "baseline" else ["emd_pred_{}_0", "emd_pred_{}_1"]
        self.refined = ["ref_pred_{}_0", "ref_pred_{}_1"] if kind == "refine" else []
        if self.refined:
            layers["RCNN.fc3"] = nn.Linear(1044, 1024)
        for head in self.heads + self.refined:
            layers |= {f"RCNN.{head.format(part)}": nn.Linear(1024, n) for part, n in (("cls", 2), ("delta", 8))}
        for layer in layers.values():
            nn.init.kaiming_normal_(layer.weight)
        layers["RPN.rpn_bbox_offsets"].weight.data /= 20
        self.layers = layers

    def save(self, path):
        body = {name: one for name, one in self.resnet.state_dict().items() if "fc." not in name and one.ndim}
        state = {f"{prefix}.{name}": one for prefix in ("resnet50", "FPN.bottom_up") for name, one in body.items()}
        state |= {
            f"{name}.{part}": one for name, layer in self.layers.items() for part, one in layer.state_dict().items()
        }
        torch.save(
            {"epoch": 30, "state_dict": state, "optimizer": {"state": {}}}, path, _use_new_zipfile_serialization=False
        )
        return path

    @torch.no_grad()
    def predict(self, rgb, count):
        """For the best `count` proposals, (proposals, instances, 5). The sides of `rgb` are multiples of 64."""
        bgr = (rgb.flip(2) - torch.tensor([103.53, 116.28, 123.675])) / torch.tensor([57.375, 57.12, 58.395])
        levels = self.pyramid(bgr.permute(2, 0, 1)[None])
        rois, sets = self.propose(levels)[:count], []
        for roi in rois:
            level = min(5, max(2, math.floor(4 + math.log2((roi[2:] - roi[:2]).prod().sqrt() / 224 + 1e-6))))
            pooled = roi_align(levels[2**level], [roi[None]], 7, 2**-level, aligned=True).flatten()
            feature = self.layers["RCNN.fc2"](self.layers["RCNN.fc1"](pooled).relu()).relu()
            answers = [self.answer(head, feature) for head in self.heads]
            for n, head in enumerate(self.refined):
                answers[n] = self.answer(head, self.layers["RCNN.fc3"](torch.cat([feature, *[answers[n]] * 4])).relu())
            scale = torch.tensor([0.1, 0.1, 0.2, 0.2])
            sets.append(torch.stack([torch.cat([moved(roi, one[:4] * scale), one[4:]]) for one in answers]))
        return torch.stack(sets)

    def answer(self, head, feature):
        logits, deltas = (self.layers[f"RCNN.{head.format(part)}"](feature) for part in ("cls", "delta"))
        return torch.cat([deltas[4:], logits.softmax(0)[1:]])

    def pyramid(self, image):
        net, maps, levels, above = self.resnet, [], {}, None
        x = net.maxpool(net.bn1(net.conv1(image)).relu())
        for stage in (net.layer1, net.layer2, net.layer3, net.layer4):
            maps.insert(0, x := stage(x))
        for n, one in enumerate(maps):
            lateral = self.layers[f"FPN.lateral_convs.{n}"](one)
            above = lateral + functional.interpolate(above, scale_factor=2, mode="bilinear") if n else lateral
            levels[32 >> n] = self.layers[f"FPN.output_convs.{n}"](above)
        return levels | {64: functional.max_pool2d(levels[32], 1, 2)}

    def propose(self, levels):
        boxes, scores = [], []
        for stride, level in levels.items():
            hidden = self.layers["RPN.rpn_conv"](level).relu()
            logits, deltas = (self.layers[f"RPN.rpn_{part}"](hidden)[0] for part in ("cls_score", "bbox_offsets"))
            for n, shape in enumerate([(32, 32), (23, 46), (18, 54)]):
                reach = (torch.tensor(shape) * stride / 4 - 1) / 2
                for y, x in torch.cartesian_prod(*map(torch.arange, level.shape[2:])).tolist():
                    centre = 7.5 + stride * torch.tensor([x, y])
                    boxes.append(moved(torch.cat([centre - reach, centre + reach]), deltas[4 * n : 4 * n + 4, y, x]))
                    scores.append(logits[2 * n : 2 * n + 2, y, x].double().softmax(0)[1])
        boxes = torch.stack(boxes)
        return boxes[nms(boxes.double(), torch.stack(scores), 0.7)]


def moved(box, deltas):
    sides = box[2:] - box[:2] + 1
    centre, reach = box[:2] + sides / 2 + deltas[:2] * sides, sides * deltas[2:].exp() / 2
    return torch.cat([centre - reach, centre + reach])
