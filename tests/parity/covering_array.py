"""A deterministic covering array: few rows, in which every valid pair of values occurs."""

from collections import Counter
from itertools import combinations


def is_compatible(dimensions, first, second):
    """`first` and `second` are (dimension, value name) tuples."""
    return all(
        other_name in dimensions[dimension][name].requires.get(other_dimension, {other_name})
        for (dimension, name), (other_dimension, other_name) in ((first, second), (second, first))
    )


def build_covering_array(dimensions):
    """Returns rows, as dicts. Each starts from an uncovered pair, and greedily adds the values that cover the most."""
    items = [(dimension, name) for dimension, values in dimensions.items() for name in values]
    compatible = {
        item: {other for other in items if other[0] != item[0] and is_compatible(dimensions, item, other)}
        for item in items
    }
    uncovered = {item: set(others) for item, others in compatible.items()}
    usage_counts = Counter()

    def complete_row(row, candidates):
        """Returns None if no valid row includes `row`."""
        missing = [dimension for dimension in dimensions if dimension not in dict(row)]
        if not missing:
            return row
        choices = [[item for item in items if item[0] == dimension and item in candidates] for dimension in missing]
        if not all(choices):
            return None
        scores = {item: len(uncovered[item].intersection(row)) for choice in choices for item in choice}
        choice = max(choices, key=lambda choice: max(scores[item] for item in choice))
        for item in sorted(choice, key=lambda item: (-scores[item], -len(uncovered[item]), usage_counts[item])):
            if completed := complete_row([*row, item], candidates & compatible[item]):
                return completed
        return None

    rows = []
    while uncovered[first := max(items, key=lambda item: len(uncovered[item]))]:
        second = max(sorted(uncovered[first]), key=lambda item: len(uncovered[item]))
        row = complete_row([first, second], compatible[first] & compatible[second])
        for one, other in combinations(row or (first, second), 2):
            uncovered[one].discard(other)
            uncovered[other].discard(one)
        if row:
            usage_counts.update(row)
            rows.append({dimension: dict(row)[dimension] for dimension in dimensions})
    return rows
