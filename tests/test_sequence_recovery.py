"""NUTS recovers a SeqGDPP's parameters from simulated sequences."""

import runpy
from pathlib import Path

import arviz as az
import numpy as np


def test_the_example_recovers_alpha_and_the_lengthscale(capsys):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sequence_inference.py"))
    fit = example["main"]()
    assert "\n0 divergences" in capsys.readouterr().out
    for name, truth in example["TRUTH"].items():
        assert az.rhat(fit)[name] < 1.03
        logs = np.log(fit.posterior[name].to_numpy())
        assert abs(logs.mean() - np.log(truth)) < 3 * logs.std(), name
        assert logs.std() < 0.13, name  # the priors' are 0.7 and 1
