"""Lets a run keep the defaults that it was made with. Stored documents are migrated in `core/store/migrations.py`."""

from swag_dist.core.store.run import RunFolder
from swag_dist.training.config.load import change
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import open_run, settings_of

# Those of the release whose runs have no lineage.
_FORMER_DEFAULTS = {"evaluate.conformal": "marginal"}


def with_stored_defaults(run: RunFolder, config: Config) -> Config:
    """Return the config with the former defaults of a finished run or a begun sweep, so that it still matches."""
    if run.lineage.exists() or not (run.results.exists() or (config.sweep and run.config.exists())):
        return config
    stored, given = settings_of(open_run(run.root.uri)[1], ()), settings_of(config, ())
    today = settings_of(Config(data=config.data), ())
    kept = {
        key: former
        for key, former in _FORMER_DEFAULTS.items()
        if (stored[key], given[key]) == (former, today[key])
    }
    return change(config, kept)
