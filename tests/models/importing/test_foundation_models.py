"""Frozen encoders match their source libraries' embeddings, and invalid ones raise clear errors."""

import json
import os
from types import SimpleNamespace

import huggingface_hub
import pytest
import timm
import torch

from explain.methods.explainers import build_explainer, get_method, make_probe_tiles
from models.bundle.registry import NAMED_ENCODERS
from models.errors import ModelError
from models.importing.foundation_models import open_encoder
from tests.support import encoders
from tests.support.encoders import (
    IMAGENET,
    SMALL_VIT_ARGUMENTS,
    SWIGLU,
    load_test_encoder,
    make_head_card,
)
from tests.support.reference_implementations import (
    compute_reference_rollout,
    compute_relative_error,
)

HALF_MEAN_STD = ((0.5,) * 3,) * 2
H_OPTIMUS = ((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517))
LAYER_SCALE = {"init_values": 1e-5}
VIRCHOW = (
    SMALL_VIT_ARGUMENTS | LAYER_SCALE | {"img_size": 224, "mlp_ratio": 5.3375, "global_pool": ""}
)
UNI2 = {"patch_size": 14, "mlp_ratio": 2.66667 * 2, "reg_tokens": 8, "no_embed_class": True}
GIGAPATH = VIRCHOW | {"patch_size": 16, "mlp_ratio": 5.33334, "global_pool": "token"}
ANY_SIZE = {"dynamic_img_size": True}
DINOV2 = {"image_size": 518, "patch_size": 14}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    encoders.use_offline_hub(monkeypatch, tmp_path / "hub")
    return lambda hub_id: encoders.create_hub_snapshot(tmp_path / "hub", hub_id)


def normalize_tiles(tiles, mean_and_std):
    mean, std = torch.tensor(mean_and_std)
    return ((tiles / 255 - mean) / std).permute(0, 3, 1, 2)


def append_patch_mean(tokens, first_patch):
    return torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(1)], dim=1)


def assert_matches_reference(source, embed_reference, mean_and_std, side_px=224):
    classifier, card = load_test_encoder(source, side_px)
    explainer, tiles = build_explainer(classifier, card), make_probe_tiles(card, 1)
    with torch.no_grad():
        expected = embed_reference(normalize_tiles(tiles, mean_and_std))
    _, maps, embeddings, _ = explainer(tiles)
    assert embeddings.shape == expected.shape and (embeddings - expected).abs().max() < 1e-3
    assert get_method(explainer) == "rollout"
    assert compute_relative_error(maps, compute_reference_rollout(classifier, tiles)) < 1e-4
    return card


@pytest.mark.parametrize(
    ("name", "architecture", "declared", "undeclared", "mean_and_std", "first_patch"),
    [
        ("uni", "vit_large_patch16_224", SMALL_VIT_ARGUMENTS, LAYER_SCALE, IMAGENET, None),
        ("uni2-h", "vit_giant_patch14_224", SMALL_VIT_ARGUMENTS, UNI2 | LAYER_SCALE | SWIGLU,
         IMAGENET, None),
        ("virchow", "vit_huge_patch14_224", VIRCHOW, SWIGLU, IMAGENET, 1),
        ("Virchow2", "vit_huge_patch14_224", VIRCHOW | {"reg_tokens": 4}, SWIGLU, IMAGENET, 5),
        ("h-optimus-0", "vit_giant_patch14_reg4_dinov2", SMALL_VIT_ARGUMENTS, {"img_size": 224},
         H_OPTIMUS, None),
        ("h0-mini", "vit_base_patch14_reg4_dinov2", VIRCHOW, SWIGLU, H_OPTIMUS, None),
        ("gigapath", "vit_giant_patch14_dinov2", GIGAPATH, {}, IMAGENET, None),
        ("kaiko-b16", "vit_base_patch16_224", SMALL_VIT_ARGUMENTS, {}, HALF_MEAN_STD, None),
        ("kaiko-l14", "vit_large_patch14_reg4_dinov2", SMALL_VIT_ARGUMENTS, ANY_SIZE,
         HALF_MEAN_STD, None),
    ],
)  # fmt: skip
def test_named_timm_encoders(
    hub, name, architecture, declared, undeclared, mean_and_std, first_patch
):
    named = NAMED_ENCODERS[name.lower()]
    file = "pytorch_model.bin" if name.startswith("uni") else "model.safetensors"
    side_px = 518 if name == "kaiko-l14" else 224
    reference = encoders.save_timm(
        hub(named.hub_id), architecture, declared, undeclared, side_px, file
    )

    def embed_reference(pixels):
        output, tokens = reference(pixels), reference.forward_features(pixels)
        if first_patch:
            return append_patch_mean(output, first_patch)
        published = output[:, 0] if output.ndim == 3 else output
        return torch.cat([published, tokens[:, reference.num_prefix_tokens :].mean(1)], dim=1)

    card = assert_matches_reference(name, embed_reference, mean_and_std)
    assert (card.encoder.source, card.encoder.revision) == (named.hub_id, encoders.COMMIT)
    assert (card.input_px, card.encoder.licence) == (224, named.licence)


def test_uni2_parameter_count():
    options = NAMED_ENCODERS["uni2-h"].options | LAYER_SCALE | SWIGLU
    with torch.device("meta"):
        network = timm.create_model("vit_giant_patch14_224", num_classes=0, **options)
    assert round(sum(weights.numel() for weights in network.parameters()) / 1e6) == 681


@pytest.mark.parametrize(
    ("hub_id", "kind", "settings", "mean_and_std", "side_px"),
    [
        ("owkin/phikon", "vit", {"intermediate_size": 100}, IMAGENET, 224),
        ("owkin/phikon-v2", "dinov2", {"patch_size": 16}, IMAGENET, 224),
        ("kaiko-ai/midnight", "dinov2", DINOV2 | {"use_swiglu_ffn": True}, HALF_MEAN_STD, 224),
        ("lab/registers", "dinov2_with_registers", DINOV2, IMAGENET, 224),
        (
            "lab/small-tiles",
            "vit",
            {"qkv_bias": False, "hidden_act": "gelu_new"},
            HALF_MEAN_STD,
            96,
        ),
    ],
)
def test_transformers_encoders(hub, hub_id, kind, settings, mean_and_std, side_px):
    reference = encoders.save_transformers(hub(hub_id), kind, **settings)

    def embed_reference(pixels):
        resampling = {"interpolate_pos_encoding": True} if kind == "vit" else {}
        tokens = reference(pixels, **resampling).last_hidden_state
        return append_patch_mean(tokens, 1 + getattr(reference.config, "num_register_tokens", 0))

    assert_matches_reference(hub_id, embed_reference, mean_and_std, side_px)


@pytest.mark.slow
@pytest.mark.parametrize("hub_id", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
def test_published_weights(hub_id):
    import transformers

    try:
        reference = transformers.AutoModel.from_pretrained(hub_id).eval()
    except OSError:
        pytest.skip("Hugging Face cannot be reached")
    processor = transformers.AutoImageProcessor.from_pretrained(hub_id)
    mean_and_std = processor.image_mean, processor.image_std
    assert_matches_reference(
        hub_id, lambda x: append_patch_mean(reference(x).last_hidden_state, 1), mean_and_std
    )


@pytest.mark.parametrize(
    ("architecture", "method"), [("test_resnet", "gradcam"), ("test_convnext", "gradcam")]
)
def test_timm_name_resolves_to_hub(hub, architecture, method):
    directory = hub(timm.get_pretrained_cfg(architecture).hf_hub_id)
    reference = encoders.save_timm(directory, architecture, {}, side_px=160)
    classifier, card = load_test_encoder(architecture, 160)
    explainer, tiles = build_explainer(classifier, card), make_probe_tiles(card)
    assert get_method(explainer) == method
    assert (explainer(tiles)[2] - reference(normalize_tiles(tiles, IMAGENET))).abs().max() < 1e-3


def test_local_copy_identified_by_directory_name(tmp_path):
    undeclared = UNI2 | LAYER_SCALE | SWIGLU
    reference = encoders.save_timm(
        tmp_path / "copy", "vit_giant_patch14_224", SMALL_VIT_ARGUMENTS, undeclared
    )
    with pytest.raises(ModelError, match=r"do not fit its config.*short name"):
        load_test_encoder(tmp_path / "copy")
    assert_matches_reference(
        (tmp_path / "copy").rename(tmp_path / "UNI2-h"),
        lambda pixels: append_patch_mean(reference.forward_features(pixels), first_patch=9),
        IMAGENET,
    )


@pytest.mark.parametrize(
    ("name", "side_px", "mpp", "settings", "tile_px", "spacing_um_px", "input_px"),
    [
        ("other", 522, 0.62, {}, 224, 1.0, 224),
        ("virchow", 1536, 0.25, {}, 224, 0.5, 224),
        ("prov-gigapath", 1536, 0.25, {}, 224, 0.5, 224),
        ("H0_mini", 1536, 0.25, {}, 224, 0.5, 224),
        ("virchow", 645, 1.0, {}, 224, 1.0, 224),  # never finer than the images
        ("other", 448, 0.25, {}, 224, 0.5, 224),  # never wider than the images
        ("other", 96, 1.0, {}, 96, 1.0, 98),
        ("other", 256, 0.5, {}, 256, 0.5, 224),
        ("other", 522, None, {}, 448, None, 448),
        ("other", 896, 0.5, {"whole_images": True}, 448, 1.0, 448),
        ("other", 96, 1.0, {"context_px": 80}, 96, 1.0, 224),
        ("other", 900, 0.25, {"tile_px": 512, "tile_mpp": 0.25}, 512, 0.25, 224),
    ],
)
def test_probe_card_field_of_view(
    tmp_path, name, side_px, mpp, settings, tile_px, spacing_um_px, input_px
):
    encoders.save_timm(tmp_path / name, "vit_huge_patch14_224", VIRCHOW, SWIGLU)
    card = make_head_card(open_encoder(tmp_path / name), side_px, mpp, **settings)
    assert (card.tile_px, card.spacing_um_px, card.input_px) == (tile_px, spacing_um_px, input_px)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "dinov2", "auto_map": {"AutoModel": "own.Model"}}, "never runs"),
        ({"model_type": "swin"}, "only ViT and DINOv2"),
        ({"model_type": "vit"}, "lacks 'patch_size'"),
        ({"architecture": "hf-hub:someone/else"}, "has no network"),
        ({"architecture": "test_vit", "model_args": {"img_size": 32, "checkpoint_path": "x.pth"},
          "mean": HALF_MEAN_STD[0], "std": HALF_MEAN_STD[1]},
         "sets checkpoint_path to 'x.pth', which is not supported"),
        ([], "neither a timm nor a transformers"),
    ],
)  # fmt: skip
def test_invalid_config_raises_before_loading_weights(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=message):
        open_encoder(tmp_path)


def test_pickle_is_not_executed(tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    encoders.save_tiny_encoder(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="has neither"):
        open_encoder(tmp_path)
    torch.save({"cls_token": MkdirPayload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="more than tensors"):
        open_encoder(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("error", "message"),
    [("GatedRepoError", r"gated: ask for access at https://huggingface.co/MahmoodLab/UNI\b"),
     ("RepositoryNotFoundError", "no such model")],
)  # fmt: skip
@pytest.mark.usefixtures("hub")
def test_hub_error_messages(monkeypatch, error, message):
    def raise_hub_error(*_, **__):
        response = SimpleNamespace(headers={}, request=None)
        raise getattr(huggingface_hub.errors, error)("refused", response=response)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_hub_error)
    with pytest.raises(ModelError, match=message):
        open_encoder("uni")


@pytest.mark.parametrize(
    ("name", "settings", "expects_warning"),
    [("other", {}, True), ("other", {"tile_mpp": 0.5}, False), ("virchow", {}, False)],
)
def test_assumed_tile_scale_warns(tmp_path, caplog, name, settings, expects_warning):
    encoders.save_tiny_encoder(tmp_path / name)
    make_head_card(open_encoder(tmp_path / name), 1536, 0.25, **settings)
    assert ("--tile-mpp" in caplog.text) == expects_warning


KAIKO_ALIAS = "1aurent/vit_large_patch14_reg4_224.kaiko_ai_towards_large_pathology_fms"


@pytest.mark.parametrize(
    ("name", "cached_id", "mean_and_std"),
    [
        (KAIKO_ALIAS, KAIKO_ALIAS, HALF_MEAN_STD),
        ("kaiko-l14", KAIKO_ALIAS, HALF_MEAN_STD),
        ("uni", "MahmoodLab/uni", IMAGENET),
    ],
)
def test_encoder_cached_under_other_id(hub, name, cached_id, mean_and_std):
    encoders.save_tiny_encoder(hub(cached_id))
    encoder = open_encoder(name)
    assert (encoder.record.source, encoder.tile_mpp) == (cached_id, 0.5)
    assert encoder.network.mean_and_std == mean_and_std


def test_offline_timm_model_without_config(hub):
    directory = hub(timm.get_pretrained_cfg("test_resnet").hf_hub_id)
    encoders.save_timm(directory, "test_resnet", {})
    (directory / "config.json").unlink()
    network = open_encoder("test_resnet").network
    assert (network.side_px, network.mean_and_std) == (160, HALF_MEAN_STD)


def test_offline_snapshot_without_branch(hub):
    encoders.save_tiny_encoder(directory := hub("lab/encoder"))
    (directory.parents[1] / "refs" / "main").unlink()
    assert open_encoder("lab/encoder").record.revision == encoders.COMMIT


def test_offline_snapshot_with_some_listed_files(hub, monkeypatch):
    def raise_incomplete(*_, **__):
        raise huggingface_hub.errors.IncompleteSnapshotError("incomplete", snapshot_path="")

    encoders.save_timm(hub("lab/encoder"), "test_resnet", {}, file="pytorch_model.bin")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_incomplete)
    assert open_encoder("lab/encoder").record.file == "pytorch_model.bin"


def test_offline_error_names_download_command(hub):
    with pytest.raises(ModelError, match=r"not in the cache.*`hf download owkin/phikon`"):
        open_encoder("phikon")
    with pytest.raises(ModelError, match=r"no encoder 'unii'.*uni, uni2-h"):
        open_encoder("unii")
