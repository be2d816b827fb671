"""The page and the notebook views."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest

import models
import pymc_occam as oc


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data + " "


def test_the_page_is_self_contained_and_names_stay_text(awkward, tmp_path):
    table, figures = oc.criteria(awkward.fits, penalties=["aic", "bic"]), plt.get_fignums()
    opened = oc.from_datatree(awkward.to_datatree())
    opened.to_html(tmp_path / "page.html", criteria=table, title="<b>Mine</b>")
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert not page.tags & {"script", "link", "iframe"}
    for words in (
        "<b>Mine</b>",
        "this ranking",
        str(2**80),
        pm.__version__,
        *map(str, table.index),
    ):
        assert words in page.text
    assert len(page.links) == 5
    images = [link.removeprefix("data:image/svg+xml;base64,") for link in page.links]
    drawn = [set(ElementTree.fromstring(base64.b64decode(x)).itertext()) for x in images]
    assert {"$a_b$", "<script>alert(1)</script>"} <= drawn[0]
    assert plt.get_fignums() == figures


def test_notebook_views_keep_names_from_html_and_mathjax(awkward):
    for shown in (awkward, oc.criteria(awkward.fits, penalties="aic")):
        view = shown._repr_html_()
        assert "script" not in Page(view).tags
        assert "<script>alert(1)</script>" in Page(view).text
        assert view.index("mathjax_ignore") < view.index("$a_b$")


def test_the_same_comparison_gives_the_same_page(traces):
    first, second = (oc.compare(traces, penalty="loo", draws=50, random_seed=3) for _ in range(2))
    assert first.to_html() == second.to_html()
    assert "pareto_k_max" in first.to_html()


@pytest.mark.filterwarnings("error")
def test_a_page_is_written_when_there_is_no_winner(fitted):
    same = np.ones(4)
    failed = oc.compare({"a": models.normal(same)}, draws=10)
    hopeless = fitted.with_penalty(lambda fit: np.inf)
    for result, cause in ((failed, "a fit failed"), (hopeless, "every utility is -inf")):
        assert cause in oc.from_datatree(result.to_datatree()).to_html()
        assert len(oc.plot_compare(result).data["model"]) == len(result.table)
    plt.close("all")


def test_a_page_of_one_observation():
    result = oc.compare({p: models.bernoulli([1], p) for p in (0.2, 0.7)}, draws=10)
    assert "0.7 is best" in result.to_html()


def test_criteria_of_other_models_are_refused(fitted):
    with pytest.raises(ValueError, match="criteria has the models"):
        fitted.to_html(criteria=oc.criteria(fitted.fits, penalties="aic").iloc[1:])


def test_one_observation_is_not_called_certain():
    coins = {p: models.bernoulli([1], p) for p in (0.5, 0.6)}
    text = " ".join(str(oc.compare(coins)).split())
    assert "One observation cannot show how sure" in text
    assert "99%" not in text


def test_sensitivity_and_recovery_each_add_a_section():
    fair = models.built(lambda: pm.Binomial("heads", 20, 0.5, observed=16))
    biased = models.built(lambda: pm.Binomial("heads", 20, pm.Beta("p", 1, 1), observed=16))
    coins = {"fair": fair, "biased": biased}
    page = oc.compare(coins, draws=50).to_html(
        sensitivity=oc.sensitivity(coins, pm.Bernoulli.dist(0.5), [0, 50], draws=50),
        recovery=oc.recovery(coins, draws=20, random_seed=1),
    )
    assert "The winner changes from biased to fair at a concentration of 18.27." in Page(page).text
    assert "Whether the models can be told apart" in Page(page).text


def test_a_note_of_the_ranking_is_not_repeated_under_the_criteria():
    coin = {"m": models.built(lambda: pm.Binomial("heads", 5, pm.Beta("p", 1, 1), observed=5))}
    result = oc.compare(coin, draws=50)
    text = Page(result.to_html(criteria=oc.criteria(coin, penalties="bic"))).text
    assert [text.count(note) for note in result.notes] == [1]
