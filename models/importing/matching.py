"""Find a network's tensors in a training checkpoint by structure, whatever wraps them.

A checkpoint is flattened to dotted keys. The search starts from each stem, the convolution that
takes RGB pixels, and tries every module above it as the backbone. The head is the nearest linear
layer of the right shape. No tensor that could affect the logits is ever dropped.
"""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from models.errors import ModelError, format_list
from models.networks.checkpoint import load_checkpoint
from models.networks.state_dict import Weights

log = logging.getLogger(__name__)

KeyConverter = Callable[[Weights], Weights]

_MAX_NESTING_DEPTH = 8  # a pickle can contain itself
_TRAINING_ONLY_KEY = re.compile(r"(?i)loss|criterion|metric|(class|pos)_weight|(^|\.)aux")
_EMA_WORD = re.compile(r"(?<![a-z])ema(?![a-z])|E(MA|ma)(?![a-z])")
# MMEngine swaps the two sets when it saves: `state_dict` is the average, and this one is not.
_MMENGINE_EMA_KEY = "ema_state_dict.steps"


@dataclass(frozen=True)
class Checkpoint:
    """Every tensor of a checkpoint, under the dotted path of dictionary keys that leads to it."""

    tensors: Weights
    dictionary_paths: dict[str, str]  # for each key, the path of the dictionary that holds it

    @classmethod
    def from_weights(cls, weights: Weights) -> "Checkpoint":
        return cls(weights, dict.fromkeys(weights, ""))

    @property
    def is_from_tiatoolbox(self) -> bool:
        return any("feat_extract" in key.split(".") for key in self.tensors)


@dataclass(frozen=True)
class Match:
    """One copy of a network in a checkpoint. It is valid if `mismatches` is empty."""

    root_key: str  # the innermost module that contains both backbone and head
    weights: Weights  # under the network's keys
    source_keys: frozenset[str]
    mismatches: list[str]
    has_separate_head: bool


def read_checkpoint(path: Path, weights_key: str | None = None) -> Checkpoint:
    """Read the tensors of `path`, or only those under `weights_key`."""
    entries = list(_iter_tensors(load_checkpoint(path)))
    if not entries:
        raise ModelError(f"{path} holds no state dict; save the model's state_dict()")
    if weights_key:
        available = dict.fromkeys(key.partition(".")[0] for key, _, _ in entries)
        entries = [entry for entry in entries if entry[0].startswith(f"{weights_key}.")]
        if not entries:
            raise ModelError(
                f"--weights-key {weights_key} is not in {path}, whose tensors are under "
                + format_list(list(available))
            )
    return Checkpoint(
        {key: tensor for key, _, tensor in entries},
        {key: dictionary_path for key, dictionary_path, _ in entries},
    )


def _iter_tensors(
    container: object, path: tuple[str, ...] = ()
) -> Iterator[tuple[str, str, Tensor]]:
    """Yield each tensor's key, the path of its container, and the tensor."""
    if isinstance(container, list | tuple):
        container = dict(enumerate(container))
    if isinstance(container, dict) and len(path) < _MAX_NESTING_DEPTH:
        for name, value in container.items():
            if isinstance(value, Tensor):
                yield ".".join((*path, str(name))), ".".join(path), value
            elif isinstance(value, dict | list | tuple):
                yield from _iter_tensors(value, (*path, str(name)))


def find_matches(checkpoint: Checkpoint, network: nn.Module, convert: KeyConverter) -> list[Match]:
    """Compare `network` with every module of the checkpoint that contains a stem.

    Args:
        checkpoint: The tensors to search.
        network: The expected network. Its tensors may be on the meta device.
        convert: Renames the tensors of one module from their library's keys to the network's.
    """
    expected = {key: t.shape for key, t in network.state_dict().items() if "num_batches" not in key}
    head = network.get_classifier()  # type: ignore[operator]
    head_name = next((name for name, layer in network.named_modules() if layer is head), "")
    stem_keys = [
        key
        for key, tensor in checkpoint.tensors.items()
        if key.endswith(".weight") and tensor.ndim == 4 and tensor.shape[1] == 3
    ]
    prefixes = [prefix for key in stem_keys for prefix in _list_prefixes(key)]
    matches: list[Match] = []
    for prefix in sorted({"", *prefixes}, key=lambda prefix: (-len(prefix), prefix)):
        has_match = any(
            key.startswith(prefix) for m in matches if not m.mismatches for key in m.source_keys
        )
        if not has_match:
            matches.append(_match_module(checkpoint.tensors, prefix, expected, head_name, convert))
    return matches


def _list_prefixes(key: str) -> list[str]:
    """Return the prefixes of `a.b.c`, innermost first: `a.b.`, `a.` and the empty one."""
    return ["", *(key[: dot.end()] for dot in re.finditer(r"\.", key))][::-1]


def _match_module(
    tensors: Weights,
    prefix: str,
    expected: Mapping[str, torch.Size],
    head_name: str,
    convert: KeyConverter,
) -> Match:
    source_keys = {key for key in tensors if key.startswith(prefix)}
    weights = convert({key[len(prefix) :]: tensors[key] for key in tensors if key in source_keys})
    weights = _unwrap_modules(_rename_sequential_children(weights, expected), expected)
    root, has_separate_head = prefix, False
    if head_shape := expected.get(f"{head_name}.weight"):
        unmatched = {
            key: tensor
            for key, tensor in weights.items()
            if key not in expected or key == f"{head_name}.weight"
        }
        layer, head_source = _find_linear_layer(unmatched, "", head_shape), weights
        if layer is None:
            outside = {key: tensor for key, tensor in tensors.items() if key not in source_keys}
            for outer_prefix in _list_prefixes(prefix):
                if (layer := _find_linear_layer(outside, outer_prefix, head_shape)) is not None:
                    root, head_source, has_separate_head = outer_prefix, outside, True
                    source_keys |= {f"{layer}weight", f"{layer}bias"}
                    break
        if layer is not None:
            _move_head(head_source, layer, weights, head_name, expected)
    mismatches = _list_mismatches(weights, expected)
    weights = {key: tensor for key, tensor in weights.items() if key in expected}
    return Match(root[:-1], weights, frozenset(source_keys), mismatches, has_separate_head)


def _rename_sequential_children(weights: Weights, expected: Collection[str]) -> Weights:
    """Restore the names that `nn.Sequential(*network.children())` replaces with indices."""
    children = {key.partition(".")[0] for key in weights}
    names = list(dict.fromkeys(key.partition(".")[0] for key in expected))
    # A network with only `features` and a head may apply functions between them, as DenseNet does.
    if len(names) <= 2 or not all(child.isdecimal() for child in children):
        return weights
    name_by_index = dict(zip(sorted(children, key=int), names, strict=False))
    return {
        re.sub(r"^\d+", lambda index: name_by_index.get(index[0], index[0]), key): tensor
        for key, tensor in weights.items()
    }


def _unwrap_modules(weights: Weights, expected: Collection[str]) -> Weights:
    """Remove the names of wrappers inside the network, as in `layer1._orig_mod.0.conv1.weight`."""
    known_names = {name for key in expected for name in key.split(".")}
    unwrapped = dict(weights)
    for key in weights:
        names = key.split(".")
        inner_names = [name for name in names[1:-1] if name in known_names or name.isdecimal()]
        short_key = ".".join([names[0], *inner_names, names[-1]])
        if short_key in expected and short_key not in unwrapped:
            unwrapped[short_key] = unwrapped.pop(key)
    return unwrapped


def _find_linear_layer(tensors: Weights, prefix: str, shape: torch.Size) -> str | None:
    """Return the prefix of the first linear layer or 1 × 1 convolution that has `shape`."""
    for key, tensor in tensors.items():
        if (
            key.startswith(prefix)
            and key.endswith(".weight")
            and (tensor.shape[:2], tensor.numel()) == (shape[:2], shape.numel())
            and not _TRAINING_ONLY_KEY.search(key[len(prefix) :])
        ):
            return key.removesuffix("weight")
    return None


def _move_head(
    source: Weights,
    layer: str,
    weights: Weights,
    head_name: str,
    expected: Mapping[str, torch.Size],
) -> None:
    """Move `layer` from `source` to `weights`, where it replaces an unused pretrained head."""
    weight_key, bias_key = f"{head_name}.weight", f"{head_name}.bias"
    shape, previous = expected[weight_key], weights.get(weight_key)
    # A layer whose output has the size of the head's input may feed the head.
    if previous is not None and layer != f"{head_name}." and len(previous) in shape[:2]:
        return
    weight, bias = source.pop(f"{layer}weight"), source.pop(f"{layer}bias", None)
    weights[weight_key] = weight.reshape(shape)
    if bias is not None or bias_key in expected:
        weights[bias_key] = torch.zeros(shape[0]) if bias is None else bias


def _can_affect_logits(key: str, tensor: Tensor) -> bool:
    """Return False for counters, and for the tensors of losses, metrics and auxiliary heads."""
    return tensor.is_floating_point() and not (
        _TRAINING_ONLY_KEY.search(key) or "num_batches" in key
    )


def _list_mismatches(weights: Weights, expected: Mapping[str, torch.Size]) -> list[str]:
    actual_shapes = {
        key: tuple(tensor.shape)
        for key, tensor in weights.items()
        if key in expected or _can_affect_logits(key, tensor)
    }
    expected_shapes = {key: tuple(shape) for key, shape in expected.items()}
    return [
        f"{key} should be {expected_shapes.get(key, 'absent')} but is "
        f"{actual_shapes.get(key, 'absent')}"
        for key in sorted(expected_shapes.keys() | actual_shapes.keys())
        if expected_shapes.get(key) != actual_shapes.get(key)
    ]


def select_match(checkpoint: Checkpoint, matches: Sequence[Match]) -> Match:
    """Choose among valid matches as timm does: EMA weights first, then `state_dict` or `model`."""

    def rank_match(match: Match) -> tuple[int, bool]:
        ema_count = len(_EMA_WORD.findall(match.root_key))
        is_default = match.root_key.partition(".")[0] in ("state_dict", "model_state_dict", "model")
        return 0 if _MMENGINE_EMA_KEY in checkpoint.tensors else ema_count, is_default

    selected = max(matches, key=rank_match)
    if any(
        rank_match(match) == rank_match(selected) and not _has_same_weights(match, selected)
        for match in matches
    ):
        raise ModelError(
            "the checkpoint holds several sets of weights; choose one with --weights-key: "
            + ", ".join(sorted({match.root_key for match in matches}))
        )
    if nan_keys := [key for key, tensor in selected.weights.items() if tensor.isnan().any()]:
        raise ModelError(f"the checkpoint holds NaN in {nan_keys[0]}; use an earlier one")
    _check_unused_tensors(checkpoint, selected, matches)
    return selected


def _has_same_weights(first: Match, second: Match) -> bool:
    return first is second or all(t.equal(second.weights[key]) for key, t in first.weights.items())


def _remove_shared_prefix(key: str, prefix: str) -> str:
    return key.removeprefix(next(filter(key.startswith, _list_prefixes(prefix))))


def _check_unused_tensors(
    checkpoint: Checkpoint, selected: Match, matches: Sequence[Match]
) -> None:
    """Raise if the model has tensors outside every match, such as a neck or a temperature."""
    paths, prefix = checkpoint.dictionary_paths, f"{selected.root_key}.".lstrip(".")
    state_dict_paths = {paths[key] for key in selected.source_keys if key in paths}
    unused_keys = [
        key
        for key, tensor in checkpoint.tensors.items()
        if not any(key in match.source_keys for match in matches)
        and _can_affect_logits(_remove_shared_prefix(key, prefix), tensor)
    ]
    ema_keys = [key for key in unused_keys if _EMA_WORD.search(key)]
    if not _EMA_WORD.search(selected.root_key) and ema_keys:
        log.warning(
            "The checkpoint's EMA tensors, such as %s, are not a complete state dict, so they are "
            "not used.", ema_keys[0],
        )  # fmt: skip
        unused_keys = [key for key in unused_keys if not _EMA_WORD.search(key)]
    if extra_keys := [
        key
        for key in unused_keys
        if paths[key] in state_dict_paths or (key.startswith(prefix) and key.endswith(".weight"))
    ]:
        can_exclude = not any(key.startswith(prefix) for key in extra_keys)
        raise ModelError(
            f"the checkpoint has tensors that the network would not use ({format_list(extra_keys)})"
            + (
                f"; if they do not affect its logits, give --weights-key {selected.root_key}"
                if can_exclude
                else "; layers added to a network are not supported"
            )
        )
