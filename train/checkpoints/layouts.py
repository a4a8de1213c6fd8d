"""The names that a model's makers give its tensors, and the backbone's names for the same ones.

No tensor gets lost here. One that has no place in the backbone stays, and `weights` refuses it.
timm's own converters are not used, because they drop tensors and resize patches in silence.
"""

import copy
import re
from collections.abc import Iterable
from typing import Any

import torch

from train.encoders.encoder import Weights

FIRST_NAMES = ("patch_embed.proj.weight", "class_embedding", "downsample_layers.0.0.weight")
"""A makers' encoder has one of these. What comes before it in a file is the encoder's prefix."""

_RENAMINGS: dict[str, dict[str, Any]] = {
    # A table applies if the file has the tensor that it is listed under, and the backbone has not.
    # DINOv2 trains its blocks in chunks, and numbers them through all the chunks.
    "blocks.0.0.norm1.weight": {r"^blocks\.\d+\.": "blocks."},
    "register_tokens": {"^register_tokens": "reg_token"},
    "storage_tokens": {"^storage_tokens": "reg_token"},
    "blocks.0.mlp.w12.weight": {r"\.w12\.": ".fc1.", r"\.w3\.": ".fc2."},
    "blocks.0.mlp.w1.weight": {r"\.w1\.": ".fc1_g.", r"\.w2\.": ".fc1_x.", r"\.w3\.": ".fc2."},
    # CLIP's image tower
    "class_embedding": {
        "^class_embedding": "cls_token",
        "^positional_embedding": "pos_embed",
        "^conv1": "patch_embed.proj",
        "^ln_pre": "norm_pre",
        "^ln_post": "norm",
        r"^transformer\.resblocks": "blocks",
        r"\.ln_(\d)": r".norm\1",
        r"\.ls_(\d)": r".ls\1",
        r"\.in_proj_": ".qkv.",
        r"\.out_proj\.": ".proj.",
        r"\.c_fc\.": ".fc1.",
        r"\.c_proj\.": ".fc2.",
    },
    # ConvNeXt. In DINOv3's, norms.3 is a second name for the final norm.
    "downsample_layers.0.0.weight": {
        r"^stages\.(\d+)\.": r"stages.\1.blocks.",
        r"^downsample_layers\.0\.": "stem.",
        r"^downsample_layers\.(\d+)\.": r"stages.\1.downsample.",
        r"\.dwconv": ".conv_dw",
        r"\.pwconv": ".mlp.fc",
        r"\.grn\.gamma": ".mlp.grn.weight",
        r"\.grn\.beta": ".mlp.grn.bias",
        r"^head\.": "head.fc.",
        r"^(norm|norms\.3)\.": "head.norm.",
    },
    # Swin merges patches at the end of a stage, and timm at the start of the next.
    "layers.0.downsample.reduction.weight": {
        r"^layers\.(\d+)\.downsample": lambda found: f"layers.{int(found[1]) + 1}.downsample",
        r"^head\.": "head.fc.",
    },
}

_HEADS = re.compile(
    r"(head\.fc|((projection|prediction|proj|dino|ibot|cls|aux|dist)_)?heads?(_dist)?"
    r"|fc|classifier|(aux|distillation|cls)_classifier|AuxLogits|aux\d|pooler"
    r"|proj|projection|projectors?|predictor|prototypes|decoder(_\w+)?|local_cls_norm"
    r"|text|text_model|(text|visual)_projection|logit_(scale|bias)"
    r"|optimizer|epoch|step)(?=\.|$)"
)
"""The first names of what is trained or saved beside an encoder, and is no part of it."""

_UNUSED = re.compile(
    r"mask_token|masked_embed|position_ids|attn_mask|relative_(position_index|coords_table)"
)
"""The last names of mask tokens, and of constants that a backbone computes for itself."""

_LIBRARIES = {
    r"embeddings\.patch_embedding|embedder\.embedder|stages\.0\.downsample_layers": (
        "transformers' names, and need hf/ORG/NAME"
    ),
    r"conv_proj\.weight|features\.0\.0\.weight": "torchvision's names, and need its model's name",
    r"layer1\.0\.conv1": "a ResNet's names, and need one such as resnet50 or timm/resnet50",
    r"stages\.0\.(0\.dwconv|blocks\.0\.conv_dw)": "a ConvNeXt's names, and need timm/convnext_*",
    r"layers\.0\.blocks\.0\.attn\.qkv": "a Swin's names, and need timm/swin_*",
}
_WIDTHS = {192: "tiny", 384: "small", 768: "base", 1024: "large", 1152: "so400m", 1280: "huge"}
_WIDTHS |= {1536: "giant", 4096: "7b"}


def part_left_out(name: str, own: Iterable[str], classifier: str | None) -> str | None:
    """Return a word for a tensor that the backbone lacks, or None if it may be an encoder's."""
    if _UNUSED.fullmatch(last := name.rpartition(".")[2]):
        return last
    if name.startswith(f"{classifier}."):
        return classifier
    head = _HEADS.match(name)
    return head[0] if head and not any(each.startswith(f"{head[0]}.") for each in own) else None


def renamed(given: Weights, own: Weights) -> Weights:
    """Return a part of a file with timm's names, unless the backbone has the makers' own."""
    for sign, table in _RENAMINGS.items():
        if sign in given and sign not in own:
            for old, new in table.items():
                given = {re.sub(old, new, name): weight for name, weight in given.items()}
    return given


def in_timms_names(given: Weights, own: Weights) -> Weights:
    """Return a part of a file with the names and the shapes of a backbone whose state is `own`."""
    given = dict(renamed(given, own))
    for name in [name for name in given if name not in own]:
        if name in given:
            _respell(name, given, own)
    if "pos_embed" in given and "pos_embed" in own and given["pos_embed"].ndim == 2:
        given["pos_embed"] = given["pos_embed"][None]
    for name in given.keys() & own.keys():
        theirs, ours = given[name].shape, own[name].shape
        if theirs != ours and [n for n in theirs if n != 1] == [n for n in ours if n != 1]:
            given[name] = given[name].reshape(ours)
    return given


def _respell(name: str, given: Weights, own: Weights) -> None:
    """Replace one tensor that the backbone lacks, if the backbone holds it in another form."""
    scale = re.sub(r"\.ls(\d)\.gamma$", r".gamma_\1", name)
    packed, values = name.replace(".fc1_g.", ".fc1."), name.replace(".fc1_g.", ".fc1_x.")
    if scale in own:
        given[scale] = given.pop(name)
    elif packed in own and values in given:
        given[packed] = torch.cat([given.pop(name), given.pop(values)])
    elif name == "proj" and "head.weight" in own:  # CLIP's projection has no bias.
        given["head.weight"] = given.pop(name).T
        if "head.bias" in own:
            given["head.bias"] = torch.zeros_like(own["head.bias"])
    elif name.endswith((".qkv.bias", ".qkv.bias_mask")):
        _split_bias(name.rpartition("qkv.")[0], given, own)


def _split_bias(attention: str, given: Weights, own: Weights) -> None:
    """DINOv3 masks the keys' bias. In most released models the other two are zero as well."""
    name = f"{attention}qkv.bias"
    if name not in given:
        return
    bias = given.pop(name) * given.pop(f"{name}_mask", 1)
    if name in own:
        given[name] = bias
        return
    for letter, third in zip("qkv", bias.tensor_split(3), strict=True):
        if f"{attention}{letter}_bias" in own or third.any():
            given[f"{attention}{letter}_bias"] = third


def in_transformers_names(given: Weights, encoder: Any) -> Weights:
    """Return a part of a file with the names that the installed transformers gives its tensors.

    Of a tensor that the library has no place for, only the name or the shape comes back.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = {"config": copy.deepcopy(encoder.config), "dtype": torch.float32}
    options |= {"ignore_mismatched_sizes": True, "output_loading_info": True}
    with torch.random.fork_rng([]):
        try:
            model, found = type(encoder).from_pretrained(None, state_dict=dict(given), **options)
        except RuntimeError:  # The library could not split or join some tensors.
            return given
    # The library fills in what the file lacks with random values.
    state = {name: w for name, w in model.state_dict().items() if name not in found["missing_keys"]}
    unfit = {name: torch.empty(0) for name in sorted(found["unexpected_keys"])}
    unfit |= {name: torch.empty(shape) for name, shape, _ in found["mismatched_keys"]}
    # Some models keep quiet about what they drop or fill in.
    before, after = (
        sum(w.numel() for w in each.values() if w.is_floating_point()) for each in (given, state)
    )
    return state | unfit if unfit or before == after else given


def advice(weights: Weights, own: Weights) -> str:
    """Return a sentence on the backbone that a file's tensors are for, where their names tell."""

    def has(pattern: str, names: Weights = weights) -> bool:
        return any(re.search(rf"(^|\.)({pattern})", name) for name in names)

    for pattern, words in _LIBRARIES.items():
        if has(pattern):
            return "" if has(pattern, own) else f" They have {words}."
    first = r"(patch_embed\.proj|visual\.conv1)\.weight$"
    filters = next((w for name, w in weights.items() if re.search(first, name)), None)
    if filters is None or filters.ndim != 4:
        return ""
    kinds = {
        r"storage_tokens|rope_embed": "dinov3",
        r"register_tokens|reg_token": "reg4_dinov2",
        r"ls1\.gamma": "dinov2",
        r"ln_pre|norm_pre": "clip_224",
        r"attn_pool\.latent": "siglip_224",
        r"cls_token": "224",
    }
    kind = next((kind for pattern, kind in kinds.items() if has(pattern)), "gap_224")
    size = _WIDTHS.get(len(filters), "*")
    if has(r"mlp\.w1\.") and size != "7b":
        size += "_plus"
    if kind == "dinov3" and any(
        w.any() for name, w in weights.items() if name.endswith("qkv.bias")
    ):
        kind += "_qkvb"
    return f" They look like those of timm/vit_{size}_patch{filters.shape[-1]}_{kind}."
