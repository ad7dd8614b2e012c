import pytest

from tests.support.finetuning import copy_with_references
from tests.support.slides import PINK, PURPLE


@pytest.fixture(scope="session")
def finetunable_models(model_pair, tmp_path_factory):
    """The tiny models with reference embeddings of pink and purple tissue, for fine-tuning."""
    directory = tmp_path_factory.mktemp("anchored")
    return [
        copy_with_references(model, directory / model.name, [PINK, PURPLE]) for model in model_pair
    ]
