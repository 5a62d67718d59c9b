"""The rules that rewrite each family's state dict keys as ours. They apply in order, each to the last result."""

import re
from typing import Literal

Family = Literal["caffe2", "pytorchvideo", "pyslowfast", "alphaction"]
Rules = list[tuple[str, str]]

# All become `PATH.STAGE.BLOCK.LAYER...`, where PATH is slow, fast or lateral and stage 0 is the stem.
# Some families count their stages from 1; angle brackets mark such a number.
CAFFE2: Rules = [
    (r"^t_pool1_subsample", "lateral.0"),
    (r"^t_res(\d)_\d+_branch2c_bn_subsample", r"lateral.<\1>"),
    (r"^(t_)?(res_)?conv1", r"\1res1_0_stem"),
    (r"^nonlocal_conv(\d)_(\d+)_bn", r"res\1_\2_non_local.out_bn"),
    (r"^nonlocal_conv(\d)_(\d+)_", r"res\1_\2_non_local."),
    (r"^t_res(\d)_(\d+)_", r"fast.<\1>.\2."),
    (r"^res(\d)_(\d+)_", r"slow.<\1>.\2."),
    (r"\.stem", ""),
    (r"branch1", "shortcut"),
    (r"branch2", ""),
    (r"^pred", "classifier"),
    (r"^box_pooled_fbonl_reduc", "bank.query"),
    (r"^lfb_1x1", "bank.rows"),
    (r"^lfb_nl(\d+)_theta", r"bank.blocks.\1.query"),
    (r"^lfb_nl(\d+)_phi", r"bank.blocks.\1.key"),
    (r"^lfb_nl(\d+)_g", r"bank.blocks.\1.value"),
    (r"^lfb_nl(\d+)_out", r"bank.blocks.\1.out"),
    (r"_bn_", ".norm_"),
    (r"_[ws]$", ".weight"),
    (r"_b$", ".bias"),
    (r"_rm$", ".mean"),
    (r"_riv$", ".variance"),
]
PYSLOWFAST: Rules = [
    (r"^s(\d)_fuse\.", r"lateral.<\1>."),
    (r"^s(\d)\.pathway0_", r"slow.<\1>."),
    (r"^s(\d)\.pathway1_", r"fast.<\1>."),
    (r"\.stem\.", ".0."),
    (r"\.res(\d+)\.", r".\1."),
    (r"\.nonlocal(\d+)\.bn", r".\1.non_local.out.bn"),
    (r"\.nonlocal(\d+)\.conv_", r".\1.non_local."),
    (r"\.(conv|conv_f2s|branch2)\.", "."),
    (r"branch1", "shortcut"),
    (r"[._]bn\.", ".norm."),
    (r"^head\.projection", "classifier"),
]
PYTORCHVIDEO: Rules = [
    (r"^model\.", ""),
    (r"^(blocks\.\d\.|detection_head\.)proj", "classifier"),
    (r"^blocks\.(\d)\.multipathway_fusion", r"lateral.\1"),
    (r"^blocks\.(\d)\.multipathway_blocks\.0", r"slow.\1"),
    (r"^blocks\.(\d)\.multipathway_blocks\.1", r"fast.\1"),
    (r"^blocks\.([345])", r"slow.<\1>"),  # I3D's third block is its pool
    (r"^blocks\.([01])", r"slow.\1"),
    (r"^(slow|fast)\.0\.", r"\1.0.0."),
    (r"\.res_blocks", ""),
    (r"branch1_conv", "shortcut"),
    (r"branch1_norm", "shortcut.norm"),
    (r"branch2\.conv_(.)", r"\1"),
    (r"branch2\.norm_(.)", r"\1.norm"),
    (r"\.(conv|conv_fast_to_slow)\.", "."),
]
ALPHACTION: Rules = [
    (r"^backbone\.", ""),
    (r"^fast\.Tconv(\d)", r"lateral.<\1>"),
    (r"^(slow|fast)\.conv1", r"\1.0.0"),
    (r"^(slow|fast)\.bn1", r"\1.0.0.bn"),
    (r"res_nl(\d)\.res_(\d+)", r"\1.\2"),
    (r"btnk\.conv1", "a"),
    (r"btnk\.conv2", "b"),
    (r"btnk\.conv3", "c"),
    (r"\.conv\.", "."),
    (r"\.bn\.", ".norm."),
    (r"^roi_heads\.action\.(feature_extractor|predictor)\.", ""),
    (r"^(cls_score|fc)\.", "classifier."),
    (r"^fc(\d)", r"hidden.<\1>"),
    (r"^ia_structure", "interaction"),
    (r"person_dim_reduce", "query"),
    (r"person_key_dim_reduce", "keys.P"),
    (r"object_dim_reduce", "keys.O"),
    (r"mem_dim_reduce", "keys.M"),
    (r"([POM])_block_(\d+)", r"blocks.\1\2"),
    (r"temporal_position_k", "key_times"),
    (r"temporal_position_v", "value_times"),
    (r"dense_params", "mixes"),
]
RULES: dict[Family, Rules] = {
    "caffe2": CAFFE2,
    "pyslowfast": PYSLOWFAST,
    "pytorchvideo": PYTORCHVIDEO,
    "alphaction": ALPHACTION,
}
# A key that only this family's files have.
IDENTIFYING_KEYS: dict[Family, str] = {
    "caffe2": r"conv1_w",
    "pyslowfast": r"s1\.pathway0_stem\.conv\.weight",
    "pytorchvideo": r"(model\.)?blocks\.0\.(multipathway_blocks\.0\.)?conv\.weight",
    "alphaction": r"(backbone\.)?slow\.conv1\.weight",
}
NOT_WEIGHTS = re.compile(r".*(_momentum|\.num_batches_tracked)|lr|model_iter|epoch|__.*")


def convert_key(name: str, family: Family, two_paths: bool) -> str:
    """Return our key for one of a family's keys. `two_paths` is true for SlowFast."""
    for pattern, replacement in [*RULES[family], ("running_mean", "mean"), ("running_var", "variance")]:
        name = re.sub(pattern, replacement, name)
    name = re.sub(r"<(\d)>", lambda number: str(int(number[1]) - 1), name)
    return re.sub(r"^(slow|fast|lateral)\.(\d)", r"encoder.backbone.body.\2" + r".\1" * two_paths, name)
