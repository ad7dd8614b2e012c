"""Third-party models known by name: pathology foundation models and WSInfer's tumor classifiers.

Each entry supplies the settings that the model's own files omit.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from models.bundle.card import EncoderOption, OptionValue
from models.bundle.class_labels import ClassLabelMapping, infer_binary_label
from models.bundle.hub import parse_repository_name

RgbValues = tuple[float, float, float]
IMAGENET: tuple[RgbValues, RgbValues] = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
HALF_MEAN_STD: tuple[RgbValues, RgbValues] = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
_H_OPTIMUS = ((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517))

_NO_DERIVATIVES = "CC BY-NC-ND 4.0"
_OWKIN, _KAIKO = "Owkin non-commercial", "kaiko.ai non-commercial"
_CLASS_TOKEN, _CLASS_TOKEN_AND_MEAN = "token", "token_avg"

_UNKNOWN_LICENSE = "see its page on Hugging Face"


@dataclass(frozen=True)
class NamedEncoder:
    hub_id: str
    network: str  # human-readable, as in "ViT-L/16"
    licence: str
    is_gated: bool = False
    mean_and_std: tuple[RgbValues, RgbValues] = IMAGENET
    options: dict[EncoderOption, OptionValue] = field(default_factory=dict)
    global_pool: str | None = None  # for a model whose config does not pool its tokens
    tile_mpp: float = 0.5  # pathology encoders are published for ×20
    other_hub_ids: tuple[str, ...] = ()


def _make_kaiko_entry(network: str, *architectures: str) -> NamedEncoder:
    """Point to a timm copy, since kaiko.ai's own release uses torch.hub, which executes code."""
    hub_id, *others = (f"1aurent/{a}.kaiko_ai_towards_large_pathology_fms" for a in architectures)
    return NamedEncoder(
        hub_id, network, _KAIKO, mean_and_std=HALF_MEAN_STD, other_hub_ids=tuple(others)
    )


NAMED_ENCODERS = {
    # A model of photographs does better on a wider field, which shows complete glands.
    "dinov2-small": NamedEncoder(
        "facebook/dinov2-small", "ViT-S/14, of photographs", "Apache-2.0", tile_mpp=1.0
    ),
    "uni": NamedEncoder("MahmoodLab/UNI", "ViT-L/16", _NO_DERIVATIVES, is_gated=True),
    "uni2-h": NamedEncoder(
        "MahmoodLab/UNI2-h", "ViT-H/14", _NO_DERIVATIVES, is_gated=True,
        options={
            "patch_size": 14, "embed_dim": 1536, "depth": 24, "num_heads": 24,
            "mlp_ratio": 5.33334, "reg_tokens": 8, "no_embed_class": True,
        },
    ),
    "virchow": NamedEncoder(
        "paige-ai/Virchow", "ViT-H/14", "Apache-2.0", is_gated=True,
        global_pool=_CLASS_TOKEN_AND_MEAN,
    ),
    "virchow2": NamedEncoder(
        "paige-ai/Virchow2", "ViT-H/14", _NO_DERIVATIVES, is_gated=True,
        global_pool=_CLASS_TOKEN_AND_MEAN,
    ),
    "h-optimus-0": NamedEncoder(
        "bioptimus/H-optimus-0", "ViT-g/14", "Apache-2.0", is_gated=True, mean_and_std=_H_OPTIMUS
    ),
    "h-optimus-1": NamedEncoder(
        "bioptimus/H-optimus-1", "ViT-g/14", _NO_DERIVATIVES, is_gated=True, mean_and_std=_H_OPTIMUS
    ),
    "h0-mini": NamedEncoder(
        "bioptimus/H0-mini", "ViT-B/14", _NO_DERIVATIVES, is_gated=True, mean_and_std=_H_OPTIMUS,
        global_pool=_CLASS_TOKEN,
    ),
    "gigapath": NamedEncoder(
        "prov-gigapath/prov-gigapath", "ViT-g/16", "Apache-2.0, for research only", is_gated=True
    ),
    "mstar": NamedEncoder("Wangyh/mSTAR", "ViT-L/16", _NO_DERIVATIVES, is_gated=True),
    "phikon": NamedEncoder("owkin/phikon", "ViT-B/16", _OWKIN),
    "phikon-v2": NamedEncoder("owkin/phikon-v2", "ViT-L/16", _OWKIN),
    "midnight": NamedEncoder(
        "kaiko-ai/midnight", "ViT-g/14", "MIT", mean_and_std=HALF_MEAN_STD,
        global_pool=_CLASS_TOKEN_AND_MEAN,
    ),
    "kaiko-s16": _make_kaiko_entry("ViT-S/16", "vit_small_patch16_224"),
    "kaiko-s8": _make_kaiko_entry("ViT-S/8", "vit_small_patch8_224"),
    "kaiko-b16": _make_kaiko_entry("ViT-B/16", "vit_base_patch16_224"),
    "kaiko-b8": _make_kaiko_entry("ViT-B/8", "vit_base_patch8_224"),
    "kaiko-l14": _make_kaiko_entry(
        "ViT-L/14", "vit_large_patch14_reg4_dinov2", "vit_large_patch14_reg4_224"
    ),
}  # fmt: skip


def get_named_encoder(name: str) -> NamedEncoder | None:
    """Look up an encoder by short name, Hub ID or repository name, ignoring case, `-` and `_`."""
    for short_name, encoder in NAMED_ENCODERS.items():
        hub_ids = (encoder.hub_id, *encoder.other_hub_ids)
        names = (short_name, *hub_ids, *(hub_id.partition("/")[2] for hub_id in hub_ids))
        if _normalize_name(name) in map(_normalize_name, names):
            return encoder
    return None


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_]", "", name).casefold()


def identify_local_encoder(directory: Path) -> NamedEncoder | None:
    """Identify a local copy by its directory name or its path in the Hugging Face cache."""
    is_snapshot = directory.parent.name == "snapshots"
    name = directory.parent.parent.name if is_snapshot else directory.name
    return get_named_encoder(parse_repository_name(name))


@dataclass(frozen=True)
class PublishedModel:
    target: str
    tissue: str
    licence: str = _UNKNOWN_LICENSE
    # Its classes are grades or patterns of cancer, beside any benign one. Otherwise one of them
    # is named as cancer, and its authors mean the others to be free of it.
    has_cancer_subtypes: bool = False

    def get_label_mapping(self, class_names: Sequence[str]) -> ClassLabelMapping:
        if self.has_cancer_subtypes:
            # The importer names the negative class of a single logit `not NAME`.
            cancers = (name for name in class_names if not name.startswith("not "))
            return ClassLabelMapping(
                [name for name in cancers if infer_binary_label(name) != "benign"]
            )
        return ClassLabelMapping([n for n in class_names if infer_binary_label(n) == "malignant"])


PUBLISHED_MODELS = {
    "kaczmarj/breast-tumor-resnet34.tcga-brca": PublishedModel(
        "breast carcinoma", "breast cancer from TCGA-BRCA (H&E)", "CC BY 4.0"
    ),
    "kaczmarj/colorectal-tiatoolbox-resnet50.kather100k": PublishedModel(
        "colorectal carcinoma, among nine tissues", "colon from NCT-CRC-HE-100K (H&E)", "CC BY 4.0"
    ),
    "kaczmarj/lung-tumor-resnet34.tcga-luad": PublishedModel(
        "lung adenocarcinoma, by pattern", "lung from TCGA-LUAD (H&E)", has_cancer_subtypes=True
    ),
    "kaczmarj/lymphnodes-tiatoolbox-resnet50.patchcamelyon": PublishedModel(
        "breast cancer in lymph nodes", "lymph nodes from PatchCamelyon (H&E)", "CC BY 4.0"
    ),
    "kaczmarj/pancreas-tumor-preactresnet34.tcga-paad": PublishedModel(
        "pancreatic adenocarcinoma", "pancreas from TCGA-PAAD (H&E)", has_cancer_subtypes=True
    ),
    "kaczmarj/prostate-tumor-resnet34.tcga-prad": PublishedModel(
        "prostate adenocarcinoma, by grade", "prostate from TCGA-PRAD (H&E)",
        has_cancer_subtypes=True,
    ),
}  # fmt: skip
