"""Starts a training or a sweep from a loaded config. It loads torch only once the quick checks have passed."""

from swag_dist.core.store.run import RunFolder
from swag_dist.errors import UsageError
from swag_dist.service.jobs.claims import check_claim
from swag_dist.service.jobs.launch import Launcher
from swag_dist.service.sweeps.default import with_default_sweep
from swag_dist.service.sweeps.space import Space
from swag_dist.terminal import Terminal
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import beside_any_run, folder_of, swept_chains


def for_its_data(config: Config) -> Config:
    """Apply the config's `by_data`, which needs the data's index."""
    if not config.by_data:
        return config
    from swag_dist.training.data.prepare import settings_for_data

    return settings_for_data(config)


def start_training(
    config: Config, terminal: Terminal, *, use_ray: bool, verbose: bool = False
) -> RunFolder:
    """Train and evaluate a run, or resume it, and return its folder."""
    config = for_its_data(config)
    if config.sweep is not None:
        raise UsageError(
            f"The config of {config.run.name} describes a sweep. Use `swag-dist sweep`, or add sweep=null."
        )
    launcher = Launcher(config, terminal, use_ray, verbose)
    if launcher.leads:
        check_claim(folder_of(config), config)
    from swag_dist.service.jobs.train import train

    train(launcher)
    return folder_of(config)


def start_sweep(
    config: Config,
    terminal: Terminal,
    *,
    use_ray: bool,
    verbose: bool = False,
    dry_run: bool = False,
) -> RunFolder:
    """Run a sweep, or resume it, and return its folder."""
    config = beside_any_run(for_its_data(config))
    config = with_default_sweep(config, swept_chains(config))
    launcher = Launcher(config, terminal, use_ray, verbose)
    if not use_ray and launcher.workers > 1:
        raise UsageError("sweep --no-ray works in one process, so it can't run under torchrun.")
    space = Space(config, launcher.workers)
    check_claim(folder_of(config), config)
    from swag_dist.service.jobs.sweep import sweep

    sweep(launcher, space, dry_run=dry_run)
    return folder_of(config)
