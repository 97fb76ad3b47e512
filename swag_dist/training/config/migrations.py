"""Lets a run keep the defaults that it was made with. Stored documents are migrated in `core/store/migrations.py`."""

from swag_dist.core.store.run import RunFolder
from swag_dist.training.config.load import change
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import open_run, settings_of

_FORMER_DEFAULTS: dict[str, object] = {"evaluate.shift": []}
_BEFORE_LINEAGES = {"evaluate.conformal": "marginal"}  # of the release whose runs have none


def with_stored_defaults(run: RunFolder, config: Config) -> Config:
    """Return the config with the former defaults of a finished run or a begun sweep, so that it still matches."""
    if not (run.results.exists() or (config.sweep and run.config.exists())):
        return config
    stored, given = settings_of(open_run(run.root.uri)[1], ()), settings_of(config, ())
    today = settings_of(Config(data=config.data), ())
    former_defaults = _FORMER_DEFAULTS | ({} if run.lineage.exists() else _BEFORE_LINEAGES)
    kept = {
        key: former
        for key, former in former_defaults.items()
        if (stored[key], given[key]) == (former, today[key])
    }
    return change(config, kept)
