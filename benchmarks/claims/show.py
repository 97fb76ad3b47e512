"""The tables, in Markdown."""

from collections.abc import Sequence

from benchmarks.claims.cases import Case, Settings
from benchmarks.claims.runs import Figures
from benchmarks.measure import spread

Try = tuple[Settings, dict[str, Figures]]  # a recipe, and each row's figures on validation data
# Each column's title, its digits, and a factor.
_COLUMNS = {
    "nll": ("NLL", 4, 1),
    "accuracy": ("Accuracy, %", 1, 100),
    "ece": ("ECE", 3, 1),
    "corrupted_nll": ("NLL, corrupted", 3, 1),
    "corrupted_accuracy": ("Accuracy, corrupted", 1, 100),
    "auroc": ("AUROC", 3, 1),
}


def _in_words(recipe: Settings) -> str:
    words = f"{recipe['swag.chains']} × {recipe['train.epochs']} epochs at {recipe['train.lr']}"
    others = ("swag.lr", "model.dropout", "train.sgld_temperature")
    return ", ".join([words, *(f"{key}={recipe[key]}" for key in others if key in recipe)])


def print_choices(case: Case, tries: Sequence[Try], chosen: dict[str, Settings]) -> None:
    print(f"\n{case.title}: each try's validation NLL, clean and corrupted\n")
    for label in (label for label, row in case.rows.items() if not row.follows):
        print(label)
        for recipe, by_row in tries:
            if figures := by_row.get(label):
                mark = " (chosen)" * (recipe == chosen[label])
                print(
                    f"- {_in_words(recipe)}: {figures['nll']:.4f}, {figures['corrupted_nll']:.3f}{mark}",
                    flush=True,
                )


def print_table(case: Case, by_row: dict[str, list[Figures]]) -> None:
    print(f"\n{case.title}: the test set, mean ± standard deviation over seeds\n")
    columns = [key for key in _COLUMNS if key != "auroc" or case.has_unknown_classes]
    print(f"| Method | Passes | {' | '.join(_COLUMNS[key][0] for key in columns)} |")
    print("|---" * (2 + len(columns)) + "|")
    for label, seeds in by_row.items():
        passes = " or ".join(map(str, sorted({figures["passes"] for figures in seeds})))
        cells = [spread([figures[key] for figures in seeds], *_COLUMNS[key][1:]) for key in columns]
        print(f"| {label} | {passes} | {' | '.join(cells)} |", flush=True)
