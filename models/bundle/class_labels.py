"""Parse class names, and map each class to benign or malignant. An unknown class is never benign.

A name has a label only if all its words are known, so `suspicious for carcinoma` and `tumour
stroma` have none and the user must supply one. Each word maps to a one-letter role, and the string
of roles is matched against a regular expression per label.
"""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from models.bundle.card import ModelCard
from models.errors import ModelError

BinaryLabel = Literal["benign", "malignant"]

_WORDS_BY_ROLE = {
    # Cancer in general: its absence is benign.
    "C": "malignant malignancy cancer cancers cancerous carcinoma carcinomas metastasis metastases "
    "metastatic mets",
    # A tumour counts as malignant, unless it is called benign.
    "T": "tumor tumors tumour tumours tumoral tumoural tumorous tum neoplasm neoplastic",
    # One kind of cancer: its absence leaves the other kinds.
    "K": "invasive invasion infiltrating microinvasive insitu cis dcis lcis idc ilc imc ibc itc "
    "adenocarcinoma adenoca cholangiocarcinoma sarcoma carcinosarcoma osteosarcoma liposarcoma "
    "leiomyosarcoma lymphoma melanoma mesothelioma glioblastoma seminoma gleason micrometastasis "
    "micrometastases macrometastasis macrometastases micromets macromets scc bcc hcc rcc ccrcc "
    "pdac crc nsclc sclc tnbc luad lusc",
    "B": "benign",
    # Tissue that is not cancer. The three-letter words are those of Kather's colorectal classes.
    "H": "normal healthy stroma stromal fat fatty adipose adipocytes immune inflammation "
    "inflammatory lymphocyte lymphocytes blood vessel vessels muscle fibrosis collagen connective "
    "adenosis fibroadenoma fibrocystic hyperplasia background debris mucus "
    "norm str adi lym mus muc deb back",
    "N": "no non not without negativefor freeof noevidenceof",
    "F": "free absent",
    # Where the tissue is from, and words that add nothing.
    "W": "tissue cell cells area areas region regions tile tiles patch patches class gland glands "
    "duct ducts lobule lobules epithelium epithelial mucosa smooth parenchyma ductal lobular "
    "squamous breast mammary lung colon colorectal rectal prostate prostatic gastric stomach liver "
    "kidney renal pancreas pancreatic skin thyroid bladder ovarian endometrial lymphnode of the",
    # What only a cancer is called.
    "G": "grade high low intermediate well moderately poorly differentiated primary positive "
    "nonsmall small large clear basal mucinous papillary micropapillary medullary tubular serous "
    "cribriform solid comedo acinar lepidic urothelial hepatocellular signetring noninvasive "
    "nospecialtype nst nos pattern isolated micro macro and with",
}
_ROLES = {word: role for role, words in _WORDS_BY_ROLE.items() for word in words.split()}
_WORDS_LONGEST_FIRST = sorted(_ROLES, key=len, reverse=True)
_NUMBER_ROLE = "W"
_MAX_NAME_LENGTH = 120

_PATTERNS: dict[BinaryLabel, list[str]] = {
    "malignant": ["[WG]*[CTK][CTKWG]*"],
    "benign": [
        "W*[BH][BHW]*",  # normal breast
        "[BHW]*N[CT]+[BHW]*",  # no tumour
        "[BHW]*[CT]+F[BHW]*",  # tumour-free
        "W*(BW*T|TW*B)W*",  # benign tumour
    ],
}

LABELS: tuple[BinaryLabel, BinaryLabel] = ("benign", "malignant")
# Benign only as the one other class of a model that finds any cancer.
_COMPLEMENT_NAMES = {"other", "others", "rest", "neg", "negative"}
# Parts of a tumour that hold no tumour cells, as in QuPath's derived class `Tumor: Necrosis`.
_NON_TUMOR_PATTERN = re.compile(r"necro|art[ei]fact|\bbed\b|negative|\bno[nt]?\b|\?", re.IGNORECASE)


def infer_binary_label(name: str) -> BinaryLabel | None:
    roles = _parse_roles(name)
    for binary_label, patterns in _PATTERNS.items():
        if roles and any(re.fullmatch(pattern, roles) for pattern in patterns):
            return binary_label
    return None


def is_generic_cancer(name: str) -> bool:
    """Return whether `name` covers every kind of cancer, so that its complement is benign."""
    return bool(re.fullmatch("W*[CT]+W*", _parse_roles(name) or ""))


@functools.lru_cache(maxsize=4096)
def _parse_roles(name: str) -> str | None:
    """Return the role string, or None for an unknown word or a possible negation (`tumour-`)."""
    unnumbered = re.sub(r"^\d+[\s_.\-]+", "", name.strip().casefold())  # as in `01_TUMOR`
    if len(name) > _MAX_NAME_LENGTH or unnumbered.endswith("-"):
        return None
    # Tokenize with the vocabulary, since `notumor` and `InSitu` have no separators.
    return _tokenize_roles(re.sub(r"[\s_\-:,.()]+", "", unnumbered))


@functools.lru_cache(maxsize=4096)
def _tokenize_roles(letters: str) -> str | None:
    if not letters:
        return ""
    prefixes = [(word, _ROLES[word]) for word in _WORDS_LONGEST_FIRST if letters.startswith(word)]
    if number := re.match(r"0*[1-9]\d*", letters):  # not 0: `tumour 0` may mean none
        prefixes.append((number[0], _NUMBER_ROLE))
    for word, role in prefixes:
        if (rest := _tokenize_roles(letters.removeprefix(word))) is not None:
            return role + rest
    return None


def normalize_class_name(name: str) -> str:
    """Make `In situ`, `InSitu` and `in_situ` compare equal, but not `HER2` and `HER2-`."""
    name = unicodedata.normalize("NFKC", name).strip()
    return re.sub(r"[\s_]+|(?<=.)-+(?=.)|(?<=\w)\.$", "", name).casefold()


@dataclass(frozen=True)
class ClassLabelMapping:
    """Binary labels of classes: explicit for the listed names, otherwise inferred from the name."""

    malignant: Sequence[str] = ()
    benign: Sequence[str] = ()

    def merge_declared(self, declared: Mapping[str, BinaryLabel | None]) -> "ClassLabelMapping":
        """Add a table's labels, if it has one for every class and `malignant` is empty."""
        if self.malignant or not all(declared.values()):
            return self
        labels = {name: self.get_explicit_label(name) or label for name, label in declared.items()}
        malignant, benign = ([n for n in labels if labels[n] == label] for label in LABELS[::-1])
        return ClassLabelMapping(malignant, [*benign, *self.benign])

    def get_explicit_label(self, name: str) -> BinaryLabel | None:
        for label, names in zip(LABELS, (self.benign, self.malignant), strict=True):
            if normalize_class_name(name) in map(normalize_class_name, names):
                return label
        return None

    def get_label(self, name: str) -> BinaryLabel | None:
        return (
            self.get_explicit_label(name)
            or infer_binary_label(name)
            or self._get_derived_label(name)
        )

    def _get_derived_label(self, name: str) -> BinaryLabel | None:
        """Label a QuPath subclass: `Tumor: Front` is malignant, `Tumor: Stroma` is ambiguous."""
        parent, _, child = name.partition(":")
        if not child:
            return None
        if self.get_label(parent) == "malignant":
            is_ambiguous = self.get_label(child) == "benign" or _NON_TUMOR_PATTERN.search(child)
            return None if is_ambiguous else "malignant"
        return self.get_explicit_label(parent) if self.get_label(child) != "malignant" else None

    def select_malignant(self, class_names: Iterable[str]) -> list[str]:
        """Return a new model's malignant classes; empty if it does not predict malignancy.

        The other classes will count as benign, so an ambiguous one raises `ModelError`.
        """
        names = list(class_names)
        for option, requested in (("--malignant", self.malignant), ("--benign", self.benign)):
            if absent := [
                name
                for name in requested
                if normalize_class_name(name) not in map(normalize_class_name, names)
            ]:
                raise ModelError(
                    f"{option} names {absent[0]!r}, but the classes are {', '.join(names)}"
                )
        malignant = [name for name in names if self.get_label(name) == "malignant"]
        if self.malignant:  # an explicit list must be complete
            if omitted := [name for name in malignant if not self.get_explicit_label(name)]:
                raise ModelError(
                    f"--malignant leaves out {', '.join(omitted)}, which usually means cancer; "
                    "add it there, or give it with --benign"
                )
            return malignant
        unknown = [name for name in names if self.get_label(name) is None]
        if malignant and unknown and not _is_cancer_vs_rest(names):
            raise ModelError(
                f"is {', '.join(map(repr, unknown))} malignant or benign? Give every malignant "
                f"class with --malignant (known so far: {', '.join(malignant)}), or these with "
                "--benign"
            )
        return malignant


def _is_cancer_vs_rest(names: list[str]) -> bool:
    return (
        len(names) == 2
        and any(map(is_generic_cancer, names))
        and any(normalize_class_name(name) in _COMPLEMENT_NAMES for name in names)
    )


def describe_labels(labels: Mapping[str, BinaryLabel | None]) -> str:
    """Format labels as in `malignant: DCIS, IDC; benign: normal`."""
    titles = {"malignant": "malignant", "benign": "benign", None: "left out"}
    groups = {
        title: [name for name, binary_label in labels.items() if binary_label == label]
        for label, title in titles.items()
    }
    return "; ".join(f"{title}: {', '.join(names)}" for title, names in groups.items() if names)


def get_class_labels(card: ModelCard) -> dict[str, BinaryLabel | None]:
    """Return the binary label of each class; empty if the model has no malignant class."""
    pairs = zip(card.class_names, card.is_malignant, strict=True)
    return (
        {name: LABELS[is_malignant] for name, is_malignant in pairs}
        if card.malignant_classes
        else {}
    )


def describe_classes(card: ModelCard) -> str:
    described = describe_labels(get_class_labels(card))
    return described or f"{', '.join(card.class_names)}; none is known to be malignant"
