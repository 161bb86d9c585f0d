"""Ranks articles by meaning (embeddings), wording (BM25) and, if given, the ticket's category."""

import logging
import math
from collections.abc import Mapping, Sequence

import bm25s
import numpy as np

from callmesh_triage.capabilities import Candidate, Findings, Hit, Passage, Query
from callmesh_triage.common.articles import Article, Section
from callmesh_triage.common.embedder import Embedder, Vectors, normalize
from callmesh_triage.common.index import article_keys, heading_key, passage_keys
from callmesh_triage.common.mail import gist
from callmesh_triage.common.text import pieces, slug, terms, without_targets
from callmesh_triage.knowledge.passages import Choice

logging.getLogger("bm25s").setLevel(logging.NOTSET)  # its import sets DEBUG

MAX_HITS = 4
MAX_QUESTIONS_PER_HIT = 2

# All on the scale of a cosine.
WORDING_WEIGHT = 0.2
PRIOR_WEIGHT = 0.12  # for each factor of e in a category's probability
MAX_SCORE_GAP = 0.3

# An article with no example questions takes this share of its embedding score from the mean of
# all its rows, and the rest from its best row.
WHOLE_ARTICLE_SHARE = 0.25

_LEAST_PROBABILITY = 0.005


class Library:
    """A searchable set of articles. A row is one of an article's titles, passages or questions."""

    def __init__(
        self, articles: Sequence[Article], vectors: Mapping[str, Vectors], embedder: Embedder
    ) -> None:
        self._articles = articles
        self._embedder = embedder
        keys = [article_keys(article) for article in articles]
        self._starts = np.cumsum([0, *map(len, keys[:-1])])
        self._rows = [
            {key: start + offset for offset, key in enumerate(own)}
            for own, start in zip(keys, self._starts.tolist(), strict=True)
        ]
        self._vectors = np.stack([vectors[key] for own in keys for key in own])
        self._by_row = _Wording([key for own in keys for key in own])
        self._by_article = _Wording([" ".join(own) for own in keys])
        self._by_topic: dict[str, list[int]] = {}
        for number, article in enumerate(articles):
            self._by_topic.setdefault(article.topic, []).append(number)
        self._has_questions = any(article.questions for article in articles)
        self._wholes = normalize(np.add.reduceat(self._vectors, self._starts))
        self._whole_shares = np.array(
            [0 if article.questions else WHOLE_ARTICLE_SHARE for article in articles], np.float32
        )
        self._all_categorised = all(article.category for article in articles)

    def search(self, queries: Sequence[Query]) -> list[Findings]:
        texts = [gist(query.text) for query in queries]
        asked = self._embedder.embed(texts, (query.embedding for query in queries))
        each_query = zip(
            queries, map(terms, texts), asked @ self._vectors.T, asked @ self._wholes.T, strict=True
        )
        return [self._rank(*each) for each in each_query]

    def _rank(self, query: Query, words: list[str], meaning: Vectors, whole: Vectors) -> Findings:
        wording = self._by_row.scores(words)
        # An article's best row counts most, so a long one is not diluted. The mean of its rows
        # counts too, or a page that touches on everything would always win.
        best_row = self._best(meaning)
        about = best_row + self._whole_shares * (whole - best_row)
        content = _mix(about, (self._best(wording) + self._by_article.scores(words)) / 2)
        scores = content + self._prior(query)
        best = np.argsort(-scores, kind="stable")[: MAX_HITS - 1].tolist()
        # The last place ignores the prior, so that the judge can catch the classifier's mistake.
        by_content = np.argsort(-content, kind="stable")[:MAX_HITS].tolist()
        best += [number for number in by_content if number not in best][:1]
        rows = _mix(meaning, wording)
        hits = [
            self._hit(number, float(scores[number]), rows, meaning)
            for number in best
            if content[number] >= content[best[0]] - MAX_SCORE_GAP
        ]
        return Findings(hits=hits, concerns=self._concerns(query.candidates))

    def _best(self, rows: Vectors) -> Vectors:
        return np.maximum.reduceat(rows, self._starts)

    def _prior(self, query: Query) -> Vectors:
        bonus = np.zeros(len(self._articles), np.float32)
        matched = 0
        for candidate in query.candidates:
            if numbers := self._by_topic.get(slug(candidate.category)):
                bonus[numbers] += math.log1p(candidate.probability / _LEAST_PROBABILITY)
                matched += 1
        if not matched:
            return bonus
        # The prior counts as far as the categories span the folder. Otherwise one file that
        # happens to be named "billing" would bury every other article about billing.
        with_article = matched * max(1, query.category_count / len(query.candidates))
        span = min(1, with_article / len(self._by_topic))
        if not self._has_questions:
            # The classifier may have learnt from these same passages. Then its guess adds little.
            span *= query.candidates[0].probability
        return np.asarray(PRIOR_WEIGHT * span**2 * bonus, np.float32)

    def _concerns(self, candidates: list[Candidate]) -> list[str]:
        """Notices a gap in a folder that is arranged by the classifier's categories."""
        covered = [slug(each.category) in self._by_topic for each in candidates]
        if self._all_categorised and any(covered) and not covered[0]:
            return [f"no article covers the category {candidates[0].category}"]
        return []

    def _hit(self, number: int, score: float, scores: Vectors, meaning: Vectors) -> Hit:
        article, rows = self._articles[number], self._rows[number]
        passages = [_passage(article.title, each, rows, scores) for each in article.sections]
        headings = [rows[heading_key(article.title, each.heading)] for each in article.sections]
        gains = (meaning[headings] - meaning[rows[article.title]]).tolist()
        questions = sorted(article.questions, key=lambda question: -scores[rows[question]])
        return Hit(
            name=article.name,
            title=article.title,
            score=round(score, 3),
            passages=Choice(article, passages, gains).passages(),
            questions=questions[:MAX_QUESTIONS_PER_HIT],
            url=article.url,
        )


def _passage(title: str, section: Section, rows: Mapping[str, int], scores: Vectors) -> Passage:
    by_piece = [scores[rows[key]] for key in passage_keys(title, section.heading, section.text)]
    nearness = max(by_piece) * 2 / 3 + scores[rows[heading_key(title, section.heading)]] / 3
    text = section.text
    if not section.quotable:  # it may be of any length, and its nearest piece says enough
        text = pieces(without_targets(text))[by_piece.index(max(by_piece))]
    return Passage(
        heading=section.heading,
        text=text,
        score=round(float(nearness), 3),
        anchor=section.anchor,
        procedure=section.procedure,
        quotable=section.quotable,
    )


def _mix(meaning: Vectors, wording: Vectors) -> Vectors:
    return np.asarray((1 - WORDING_WEIGHT) * meaning + WORDING_WEIGHT * wording, np.float32)


class _Wording:
    """BM25 scores of some texts, scaled so that the best is 1 unless even that one is weak."""

    def __init__(self, texts: list[str]) -> None:
        self._index = bm25s.BM25()
        # bm25s cannot index a corpus without a term, and no query holds this one.
        self._index.index([terms(text) or [" "] for text in texts], show_progress=False)
        self._size = len(texts)
        self._one_rare_term = 0.4 * math.log(1 + len(texts))

    def scores(self, query: list[str]) -> Vectors:
        if not query:
            return np.zeros(self._size, np.float32)
        scores = self._index.get_scores(list(dict.fromkeys(query)))
        return np.asarray(scores / max(scores.max(), self._one_rare_term), np.float32)
