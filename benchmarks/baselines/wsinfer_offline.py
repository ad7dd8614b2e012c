"""WSInfer's command line, for its own environment, without the registry that it downloads."""

import wsinfer_zoo.client

wsinfer_zoo.client.load_registry = lambda: wsinfer_zoo.client.ModelRegistry(models={})

if __name__ == "__main__":
    from wsinfer.cli.cli import cli

    cli()
