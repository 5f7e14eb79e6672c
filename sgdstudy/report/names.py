"""The plain name of each claim, in the groups and the order that a page has."""

import re

from sgdstudy.report.numbers import in_one_style

GROUPS = {
    "Is the run sound?": {
        "update": "The weights move by the logged step",
        "f-star": "The loss stays above its minimum",
        "batch-var": "A batch divides the variance",
        "second-moment": "A batch gradient is signal plus noise",
        "unbiased": "A batch gradient is unbiased",
    },
    "Does the predicted curve match?": {
        "prediction": "The gap follows the predicted curve",
        "exact-moments": "The gap follows the exact curve of ridge",
        "divergence": "SGD diverges above the critical step",
    },
    "Bounds on the gap": {
        "cvx-last": "Last iterate, convex",
        "sc-decay": "Strongly convex, any schedule",
        "sc-const": "Strongly convex, constant step",
        "sc-inv": "Strongly convex, 1/τ with an offset",
        "sc-slow": "Strongly convex, 1/τ too small",
        "bcn-const": "Constant step, from the variance",
        "bcn-inv": "1/τ with an offset, from the variance",
        "zero-noise": "Gradient descent converges linearly",
    },
    "Bounds on the mean gap": {
        "cvx-step": "Step-weighted mean gap, convex",
        "handbook": "Step-weighted mean gap, from the noise at the optimum",
        "cvx-avg": "Mean gap, any falling step",
        "cvx-poly": "Mean gap, step falling as a power",
        "cvx-sqrt": "Mean gap, 1/√τ step",
        "dekel": "Mean gap, constant step",
    },
    "Bounds on the distance to the optimum": {
        "contraction": "Distance, any schedule",
        "dist-const": "Distance, constant step",
        "dist-inv": "Distance, 1/τ with an offset",
        "gower-const": "Distance, constant step, from the noise at the optimum",
        "gower-switch": "Distance, constant and then 1/τ",
        "offset": "Distance, 1/τ, from the noise at the optimum",
        "staged": "Distance, steps in stages",
    },
    "Bounds on the gradient, which need no convexity": {
        "grad-bound": "Mean gradient, any schedule",
        "grad-const": "Mean gradient, constant step",
        "grad-sqrt": "Mean gradient, 1/√τ step",
        "grad-inv": "Mean gradient, 1/τ step",
        "robbins-monro": "The gradient vanishes under Robbins-Monro steps",
        "bcn": "Mean gradient, from the variance",
        "ghadimi-lan": "Summed descent, for steps up to 2/L",
    },
    "Steps of the proofs": {
        "smooth": "Smoothness limits each step",
        "descent": "A step descends on average",
        "pl": "The gradient bounds the gap",
        "sc-step": "A step shrinks the gap",
        "dist-step": "A step shrinks the distance",
        "step-sum": "The sum of the steps",
        "sc-product": "The product of the contractions",
        "hit-grad": "The gradient gets small in time",
        "hit-gap": "The gap gets small in time",
    },
}
OWN_GROUP = "Your own bounds"
NAMES = {claim: name for names in GROUPS.values() for claim, name in names.items()}
IN_A_SENTENCE = re.compile(
    rf"(?<![\w-])({'|'.join(claim for claim in NAMES if '-' in claim)}|(?<=a case of )\w+)(?![\w-])"
)


def name_of(claim: str) -> str:
    return NAMES.get(claim, claim)


def group_of(claim: str) -> str:
    return next((group for group, names in GROUPS.items() if claim in names), OWN_GROUP)


def in_plain_words(text: str) -> str:
    """With claims under their names, and numbers in the pages' style."""
    return in_one_style(IN_A_SENTENCE.sub(lambda found: f"“{name_of(found[0])}”", text))


def labelled(label: str) -> str:
    """An experiment's "sc-const: ridge on diabetes" or "batch-var without repeats: …", under the plain name."""
    first = re.split("[: ]", label)[0]
    label = name_of(first) + label[len(first) :] if "-" in first or label.startswith(f"{first}:") else label
    return label[:1].upper() + label[1:] if label[:1].isascii() and label[1:2].isalpha() else label
