"""The race's tables and its chart."""

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.timing import Table


def steps_to(target, found):
    """Between the two runs that end on either side of the target, in the logarithm of the steps."""
    steps, means = np.array(found["steps"]), np.mean(found["losses"], 1)
    if not (reached := means <= target).any():
        return None
    n = reached.argmax()
    if n == 0:
        return steps[0]
    return np.exp(np.interp(target, means[[n, n - 1]], np.log(steps[[n, n - 1]])))


def _tabulate(task, results, length, target):
    table = Table(
        f"{task}: AdamW ends at {target:.3f} after {length} steps",
        *("Optimizer", "rate", "b1", "b2", "decay", "trials", f"loss at {length // 2} steps"),
        *("steps to that loss", "AdamW's steps ÷ these", "s", "AdamW's time ÷ this"),
    )
    for name, found in results.items():
        cells = ["not reached", "", "", ""]
        if steps := steps_to(target, found):
            seconds = np.interp(steps, found["steps"], found["s"])
            bound = "≤ " * bool(steps == found["steps"][0])
            cells = [f"{bound}{steps:.0f}", f"{length / steps:.2f}"]
            cells += [f"{seconds:.2f}", f"{results['AdamW']['s'][-1] / seconds:.2f}"]
        ends = found["losses"][found["steps"].index(length // 2)]
        numbers = (f"{found['settings'][k]:.3g}" for k in ("rate", "b1", "b2", "decay"))
        half = f"{np.mean(ends):.3f} ± {np.std(ends, ddof=1):.3f}"
        table.row(name, *numbers, str(found["trials"]), half, *cells)


def report(results, chart):
    figure, rows = plt.subplots(
        len(results), 2, figsize=(11, 3.6 * len(results)), layout="constrained", squeeze=False
    )
    for (task, each), row in zip(results.items(), rows, strict=True):
        target = np.mean(each["AdamW"]["losses"][-1])
        _tabulate(task, each, each["AdamW"]["steps"][-1], target)
        for axes, unit, label in zip(row, ("steps", "s"), ("steps", "seconds"), strict=True):
            for name, found in each.items():
                ends = np.array(found["losses"])
                axes.errorbar(found[unit], ends.mean(1), ends.std(1, ddof=1), label=name)
            axes.axhline(target, color="grey", linestyle=":")
            axes.set(
                title=task, xlabel=f"the run's length in {label}", ylabel="final held-out loss"
            )
    figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(chart, dpi=100)
