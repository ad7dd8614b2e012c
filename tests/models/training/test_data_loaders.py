import multiprocessing

import pytest
import torch

from models.data.datasets import find_labeled_images, validate_images
from models.devices import count_gpus
from models.errors import ModelError
from models.networks.classifier import Classifier
from models.training import sampling
from models.training.config import CentralConfig
from models.training.sampling import ImageSet
from models.training.trainer import Trainer
from tests.support.bundles import make_card
from tests.support.images import make_image, save_image

CARD = make_card("test_resnet", 32)
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def images(tmp_path):
    for seed in range(24):
        label = seed % 2
        save_image(
            tmp_path / f"{('benign', 'malignant')[label]}/{seed}.png", make_image(label, seed)
        )
    return validate_images(find_labeled_images(tmp_path, mpp=1))


def make_trainer(images, device="cpu", epochs=2, **options):
    torch.manual_seed(0)
    config = CentralConfig(epochs=epochs, batch_size=4)
    classifier = Classifier(CARD)
    classifier.network.drop_rate = 0.2  # so that it matters who draws from torch's generator
    return Trainer(classifier, ImageSet(images, CARD, full_images=False), config, device, **options)


def test_weights_independent_of_worker_count(images):
    weights, children = [], []
    for processes in (0, 1, 3):
        trainer, workers = make_trainer(images, loader_processes=processes), set()
        for _ in range(2):
            trainer.train_epoch(
                lambda workers=workers: workers.update(multiprocessing.active_children())
            )
        weights.append(
            torch.cat([parameter.flatten() for parameter in trainer.final_model.parameters()])
        )
        children.append(len(workers - set(multiprocessing.active_children())))
    assert torch.equal(weights[0], weights[1]) and torch.equal(weights[0], weights[2])
    assert children == [0, 2, 6]


def test_worker_read_error_is_one_line(images, monkeypatch):
    monkeypatch.setattr(sampling, "_CACHE_BYTES", 0)
    images[5].path.write_bytes(b"no picture")
    with pytest.raises(ModelError, match=images[5].path.name) as error:
        make_trainer(images, loader_processes=2).train_epoch()
    assert "\n" not in str(error.value)


@pytest.mark.skipif(not count_gpus(), reason="needs CUDA")
def test_training_on_cuda(images):
    trainer = make_trainer(images, "cuda", epochs=12)
    losses = [trainer.train_epoch() for _ in range(12)]
    assert min(losses[-3:]) < losses[0]
