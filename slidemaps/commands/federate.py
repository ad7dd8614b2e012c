"""`slidemaps federate`: federated training, simulated on one machine or deployed across sites."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Unpack

from slidemaps.commands import options
from slidemaps.commands.options import Bounds, command, make_list_option, make_option
from slidemaps.commands.printing import print_message, print_trained_bundle

if TYPE_CHECKING:
    from models.bundle.loader import Bundle

_KeyDirectory = Annotated[
    options.PathArgument, make_option("this party's own directory, from `federate keys`")
]
_ConnectTimeout = Annotated[
    float, make_option("seconds to wait for the other party to connect"), Bounds(0, 1e7)
]


class _FederatedOverrides(options.RecipeOverrides, total=False):
    """Overrides of the recipe's settings. Those below are also CLI options."""

    rounds: Annotated[int, make_option("rounds of averaging (default: 20)")]
    local_epochs: Annotated[
        int, make_option("a site's passes over its data in each round (default: 1)")
    ]
    local_steps: Annotated[
        int,
        make_option("average after this many steps, for sites that differ (default: once a round)"),
    ]
    client_fraction: Annotated[
        float, make_option("the fraction of sites that train in each round (default: 1)")
    ]
    proximal_mu: Annotated[
        float, make_option("the weight of FedProx's proximal term, such as 0.01 (default: 0)")
    ]


def _print_key_directories(directories: dict[str, Path], _: dict[str, Any]) -> bool:
    for party, directory in directories.items():
        print_message(f"For {party}: {directory}")
    print_message("Send each site its own directory by a private route, and keep no copy of it.")
    return True


@command(_print_key_directories)
def federate_keys(
    out: options.OutputDirectory,
    *,
    address: Annotated[str, make_option("HOST:PORT, where sites will reach the coordinator")],
    sites: Annotated[Sequence[str], make_list_option("the sites' names")],
) -> dict[str, Path]:
    """Generate the keys of a coordinator and its sites. Run it again to add sites.

    Returns:
        The key directory of each party.

    Raises:
        SlideError: If an argument has the wrong type.
        ModelError: If `address` or a site's name is invalid, or `out` holds the keys of another
            address.
    """
    from models.federation.keys import make_keys

    return make_keys(Path(out), address, sites)


@command(print_trained_bundle)
def federate_simulate(
    data: options.LabelledImages,
    out: options.OutputDirectory,
    *,
    arch: options.Architecture = None,
    sites: Annotated[
        int | None, make_option("how many sites share the data (default: 3)"), Bounds(1, 1000)
    ] = None,
    partition: Annotated[
        Literal["equal", "site", "skewed"],
        make_option("equal shards, by the data's site column, or with skewed classes"),
    ] = "equal",
    mpp: options.Mpp = None,
    recipe: options.RecipeName = "default",
    malignant: options.Malignant = (),
    benign: options.Benign = (),
    tissue: options.Tissue = None,
    about: options.About = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    **settings: Unpack[_FederatedOverrides],
) -> "Bundle":
    """Split one dataset among simulated sites on this machine. Running it again resumes.

    Returns:
        The trained model bundle.

    Raises:
        SlideError: If an argument has the wrong type or is out of range.
        ModelError: If the data, the recipe or the output directory is invalid.
    """
    from models.training.config import FederatedConfig, load_preset
    from slidemaps.modeling.federated import simulate_federation
    from slidemaps.modeling.training import TrainingJob

    config = load_preset(FederatedConfig, recipe, **settings)
    class_labels, data = options.parse_class_labels(malignant, benign), Path(data)
    model = TrainingJob(out, overwrite, config, arch, class_labels, tissue, about, [data])
    return simulate_federation(model, model.load_data(data, mpp), partition, sites, device)


@command(print_trained_bundle)
def federate_serve(
    keys: _KeyDirectory,
    out: options.OutputDirectory,
    *,
    arch: options.Architecture = None,
    classes: Annotated[
        Sequence[str], make_list_option("the model's classes (default: most sites')")
    ] = (),
    malignant: options.Malignant = (),
    benign: options.Benign = (),
    recipe: options.RecipeName = "default",
    listen: Annotated[str | None, make_option("HOST:PORT, if not the keys' address")] = None,
    min_sites: Annotated[int, make_option("fail a round that fewer sites finish")] = 2,
    wait: _ConnectTimeout = 3600,
    round_timeout: Annotated[
        float, make_option("seconds after which a site counts as stalled"), Bounds(1, 1e7)
    ] = 3600,
    tissue: options.Tissue = None,
    about: options.About = None,
    overwrite: options.Overwrite = False,
    **settings: Unpack[_FederatedOverrides],
) -> "Bundle":
    """Coordinate the training of the sites. Running it again resumes.

    Returns:
        The trained model bundle.

    Raises:
        SlideError: If an argument has the wrong type or is out of range.
        ModelError: If the keys or the recipe are invalid, or fewer than `min_sites` sites connect
            or finish a round.
    """
    from models.federation.keys import Keys
    from models.federation.server import run_server
    from models.training.config import FederatedConfig, load_preset
    from slidemaps.errors import require_between
    from slidemaps.modeling.federated import coordinate_sites
    from slidemaps.modeling.training import TrainingJob

    config = load_preset(FederatedConfig, recipe, **settings)
    party_keys = Keys.read(Path(keys), is_coordinator=True)
    require_between("--min-sites", min_sites, 1, max(1, len(party_keys.load_site_keys())))
    model = TrainingJob(
        out, overwrite, config, arch, options.parse_class_labels(malignant, benign), tissue, about
    )
    with (
        model.writer.lock_work_directory() as work_directory,
        run_server(party_keys, listen, round_timeout) as link,
    ):
        return coordinate_sites(model, work_directory, link, classes, min_sites, wait)


@command(print_trained_bundle)
def federate_join(
    keys: _KeyDirectory,
    data: options.LabelledImages,
    out: options.OptionalOutputDirectory = None,
    *,
    mpp: options.Mpp = None,
    device: options.Device = "auto",
    wait: _ConnectTimeout = 3600,
    overwrite: options.Overwrite = False,
) -> "Bundle | None":
    """Join a federated training as a site. The output directory receives the trained model.

    Returns:
        The trained model bundle, or None if `out` is None.

    Raises:
        SlideError: If an argument has the wrong type or is out of range.
        ModelError: If the keys or the data are invalid, or the coordinator cannot be reached.
    """
    from models.federation.keys import Keys
    from slidemaps.modeling.bundle_writer import BundleWriter
    from slidemaps.modeling.federated import join_federation

    party_keys = Keys.read(Path(keys), is_coordinator=False)
    directory = None if out is None else BundleWriter(out, overwrite, [Path(data)])
    return join_federation(party_keys, Path(data), mpp, device, wait, directory)
