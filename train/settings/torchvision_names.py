"""torchvision's classifiers, listed so that a login node can check a name without importing it."""

_SIZES = {
    "alexnet": [""],
    "convnext_": ["tiny", "small", "base", "large"],
    "densenet": ["121", "161", "169", "201"],
    "efficientnet_": [*(f"b{number}" for number in range(8)), "v2_s", "v2_m", "v2_l"],
    "googlenet": [""],
    "inception_": ["v3"],
    "maxvit_": ["t"],
    "mnasnet": ["0_5", "0_75", "1_0", "1_3"],
    "mobilenet_": ["v2", "v3_small", "v3_large"],
    "regnet_x_": ["400mf", "800mf", "1_6gf", "3_2gf", "8gf", "16gf", "32gf"],
    "regnet_y_": ["400mf", "800mf", "1_6gf", "3_2gf", "8gf", "16gf", "32gf", "128gf"],
    "resnet": ["18", "34", "50", "101", "152"],
    "resnext": ["50_32x4d", "101_32x8d", "101_64x4d"],
    "shufflenet_v2_": ["x0_5", "x1_0", "x1_5", "x2_0"],
    "squeezenet": ["1_0", "1_1"],
    "swin_": ["t", "s", "b", "v2_t", "v2_s", "v2_b"],
    "vgg": [depth + norm for depth in ("11", "13", "16", "19") for norm in ("", "_bn")],
    "vit_": ["b_16", "b_32", "l_16", "l_32", "h_14"],
    "wide_resnet": ["50_2", "101_2"],
}
NAMES = [family + size for family, sizes in _SIZES.items() for size in sizes]
RESNETS = [name for name in NAMES if name.startswith(("resne", "wide_resnet"))]
