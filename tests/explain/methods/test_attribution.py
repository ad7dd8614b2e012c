"""Class maps decompose the logits, and attribution decomposes the calibrated log-odds."""

import numpy as np
import pytest
import timm
import torch

from explain.ensemble import Ensemble
from explain.heatmap_scale import add_heatmap_spec
from explain.methods.attribution import compute_attribution, describe_attribution_limits
from explain.methods.explainers import build_explainer, make_probe_tiles
from explain.runtime.torch_runtime import TorchRuntime
from models.bundle.card import Calibration
from models.bundle.loader import Bundle, find_bundles
from models.bundle.probabilities import to_probabilities
from models.networks.classifier import get_training_options
from tests.support.bundles import make_card, make_dense_card, make_random_classifier
from tests.support.reference_implementations import compute_relative_error

CLASSES = ("fat", "stroma", "invasive")
CALIBRATION = Calibration(scale=1.7, bias=-0.4)


def make_vit_card(pooling, **overrides):
    options = {"img_size": 96, "global_pool": pooling}
    return make_card("test_vit", architecture_options=options, **overrides)


def compute_log_odds(card, logits, is_target):
    p = to_probabilities(card, logits)[:, is_target].sum(axis=1)
    return np.log(p / (1 - p))


@pytest.mark.parametrize(
    "card",
    [
        make_card("test_resnet"),
        make_card("test_resnet", classes=("malignant", "benign")),
        make_card("test_convnext", classes=CLASSES),
        make_dense_card(classes=CLASSES),
        *(make_vit_card(pooling, classes=CLASSES) for pooling in ("token", "avg", "token_avg")),
        make_vit_card("token", patch_head=True),
    ],
    ids=["cnn", "reversed", "nonlinear", "dense", "token", "avg", "token_avg", "patch_head"],
)
def test_attribution_mean_is_calibrated_log_odds(card):
    classifier = make_random_classifier(card)
    card = add_heatmap_spec(classifier, card, None).model_copy(update={"calibration": CALIBRATION})
    scores = TorchRuntime(classifier, card).score_tiles(make_probe_tiles(card).numpy())
    ensemble, outputs = Ensemble([card]), {0: (scores.logits, scores.class_maps)}
    targets = {None: card.is_malignant} | dict(enumerate(np.eye(len(card.class_names), dtype=bool)))
    for class_index, is_target in targets.items():
        attribution = ensemble.compute_attribution(outputs, 14, class_index)
        expected = compute_log_odds(card, scores.logits, is_target)
        assert attribution.mean(axis=(1, 2)) == pytest.approx(expected, abs=1e-4)
        assert attribution.std(axis=(1, 2)).min() > 0


@pytest.mark.parametrize("classes", [("benign", "malignant"), ("malignant", "benign"), CLASSES])
def test_attribution_predicts_effect_of_replacing_a_cell(classes):
    card, rng = (
        make_card("test_resnet", classes=classes, calibration=CALIBRATION),
        np.random.default_rng(0),
    )
    logits = rng.normal(size=(5, card.logit_count))
    class_maps = rng.normal(size=(5, 20, 20, card.logit_count))
    attribution = compute_attribution(card, logits, class_maps, card.is_malignant, 20)
    replaced = logits + (class_maps.mean(axis=(1, 2)) - class_maps[:, 3, 7]) / 400
    before, after = (compute_log_odds(card, x, card.is_malignant) for x in (logits, replaced))
    assert attribution[:, 3, 7] - before == pytest.approx(400 * (before - after), abs=0.02)


@pytest.mark.parametrize("pooling", ["avg", "token_avg"])
def test_class_maps_of_pooled_patches_sum_to_logits(pooling):
    card = make_vit_card(pooling, classes=CLASSES)
    classifier, tiles = make_random_classifier(card), make_probe_tiles(card)
    class_maps, vit = build_explainer(classifier, card)(tiles)[3], classifier.network
    tokens = classifier.encode(tiles)
    without_patches = classifier.head(torch.cat([tokens[:, :1], 0 * tokens[:, 1:]], 1))
    assert vit.global_pool == pooling
    assert (
        compute_relative_error(class_maps.mean((1, 2)), classifier(tiles) - without_patches) < 1e-4
    )


@pytest.mark.parametrize("options", [{}, {"reg_tokens": 2, "init_values": 0.5}], ids=str)
def test_direct_logit_attribution_matches_attention_weights(monkeypatch, options):
    """Each patch's term is the attention paid to it, times the direct gradient by that weight."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *a, **kwargs: create(*a, **kwargs | options))
    card = make_vit_card("token")
    classifier, tiles = make_random_classifier(card), make_probe_tiles(card, 1)
    actual, vit = build_explainer(classifier, card)(tiles)[3].flatten(), classifier.network
    weights, outputs, residuals = [], [], []

    def detach_attention(_module, _inputs, attention):
        weights.append(attention.detach().requires_grad_())
        return weights[-1]

    def record_output(_module, _inputs, output):
        outputs.append(output)
        return output.detach()

    for block in vit.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(detach_attention)
        block.ls1.register_forward_hook(record_output)
    vit.norm.register_forward_pre_hook(lambda _, inputs: residuals.append(inputs[0][0, 0]))
    classifier(tiles)
    added, std = sum(outputs)[0, 0], (residuals[0].var(correction=0) + vit.norm.eps).sqrt()
    (vit.head.weight[0] @ (vit.norm.weight * (added - added.mean()) / std)).backward()
    expected = sum((w * w.grad)[0, :, 0, vit.num_prefix_tokens :].sum(0) for w in weights)
    assert compute_relative_error(actual / len(actual), expected.detach()) < 1e-4


def test_model_without_maps_adds_its_log_odds_evenly():
    cards, class_maps = [make_card("test_resnet")] * 2, np.array([[[[1.0], [3]], [[5], [7]]]])
    outputs = {0: (np.array([[2.0]]), class_maps), 1: (np.array([[-4.0]]), None)}
    [attribution] = Ensemble(cards).compute_attribution(outputs, 2)
    assert attribution == pytest.approx(np.array([[-2.5, -1.5], [-0.5, 0.5]]))


def test_new_vit_pools_class_token_and_patches():
    assert get_training_options("test_vit", 96) == {"img_size": 96, "global_pool": "token_avg"}
    assert "global_pool" not in get_training_options("vit_base_patch16_gap_224", 96)
    assert make_vit_card("token_avg").format_version == 3


def test_limits_name_models_whose_cells_are_not_terms_of_the_logit():
    cards = [make_vit_card(pooling, name=pooling) for pooling in ("token", "avg", "token_avg")]
    cards = [add_heatmap_spec(make_random_classifier(card), card, None) for card in cards]
    [limitation] = describe_attribution_limits(cards)
    assert limitation.startswith("token classifies from its class token alone")


def test_patch_head_leaves_identity_of_bundled_vit_unchanged():
    """Results in format 2 find their model by its identity, to be fine-tuned."""
    [vit] = find_bundles("breast-vit-tiny")
    format_2_card = vit.card.model_copy(update={"patch_head": False})
    assert (vit.card.format_version, format_2_card.format_version) == (3, 2)
    assert vit.identity == Bundle(vit.directory, format_2_card).identity
