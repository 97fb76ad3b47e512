import numpy as np
import pandas as pd
import pytest

from tests.support.runs import command

QUICK = [
    "swag.mode=folds",
    "swag.chains=3",
    "train.epochs=20",
    "evaluate.num_samples=2",
    "baselines.methods=[]",
]
FLIPPED = [7, 120, 333]


def loans(count, seed):
    """`income` decides, `town` helps, and `shoes` and `day` say nothing."""
    generator = np.random.default_rng(seed)
    income, town = (
        generator.normal(50, 10, count).round(2),
        generator.choice(["Oslo", "=Köln", "Rome"], count),
    )
    days = np.datetime64("2022-01-01") + 400 * seed + generator.integers(400, size=count)
    table = {"id": [f"{seed}-{number}" for number in range(count)], "income": income, "town": town}
    table |= {"shoes": generator.normal(42, 2, count).round(1), "day": days.astype(str)}
    is_repaid = income + 5 * (town == "Oslo") + generator.normal(0, 2, count) > 51
    return pd.DataFrame(table | {"repaid": np.where(is_repaid, "yes", "no")})


def fit(folder, *sources, name="run", tracking=False, target="repaid", more=()):
    settings = [
        f"run.storage={folder}",
        f"run.name={name}",
        f"tracking.enabled={tracking}",
        "tracking.log_model=false",
    ]
    command("fit", *sources, "--target", target, *settings, *QUICK, *more)
    return folder / name


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Its table has three wrong labels, and before those a row without any."""
    folder, table = tmp_path_factory.mktemp("loans"), loans(600, 0)
    table.loc[FLIPPED, ["income", "repaid"]] = [[75, "no"], [25, "yes"], [72, "no"]]
    table.loc[2, "repaid"] = ""
    table.to_csv(folder / "loans.csv", index=False)
    return fit(folder, folder / "loans.csv", tracking=True)
