"""Labels tickets with a trained model."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from callmesh_triage.capabilities import Candidate, Label, Priority, Ticket
from callmesh_triage.classifier.kinds import Kinds
from callmesh_triage.classifier.long_texts import with_their_parts
from callmesh_triage.classifier.model import Model
from callmesh_triage.classifier.screening import screen
from callmesh_triage.common import urgency
from callmesh_triage.common.articles import Article
from callmesh_triage.common.embedder import Embedder, Vectors
from callmesh_triage.common.mail import gist
from callmesh_triage.common.text import slug

MAX_CANDIDATES = 5


class Classifier:
    def __init__(
        self,
        model: Model,
        kinds: Kinds,
        embedder: Embedder,
        articles: Sequence[Article],
        min_confidence: float,
        never_answer: Sequence[str] = (),
        min_likeness: float | None = None,
    ) -> None:
        """A ticket within `min_likeness` of an example vouches for its category's article."""
        self._min_likeness = min_likeness
        self._articles: defaultdict[str, list[str]] = defaultdict(list)
        for article in articles:
            self._articles[article.topic].append(article.name)
        self._model = model
        self._kinds = kinds
        self._never_answer = set(map(slug, never_answer))
        self._embedder = embedder
        self._min_confidence = min_confidence
        self._usual: dict[str, Priority] = {
            article.topic: article.priority for article in reversed(articles) if article.priority
        }

    def label(self, tickets: Sequence[Ticket]) -> list[Label]:
        texts = [gist(ticket.text) for ticket in tickets]
        vectors = self._embedder.embed(texts)
        chances = self._model.probabilities(texts, with_their_parts(texts, vectors, self._embedder))
        return [self._label(*each) for each in zip(tickets, texts, vectors, chances, strict=True)]

    def _label(self, ticket: Ticket, text: str, vector: Vectors, chances: Vectors) -> Label:
        names = self._model.categories
        candidates = [
            Candidate(category=names[number], probability=round(float(chances[number]), 3))
            for number in np.argsort(-chances, kind="stable")[:MAX_CANDIDATES]
        ]
        best = candidates[0]
        doubt = None
        # Rounding can make a confidence 1, and that threshold is for reviewing everything.
        if best.probability < self._min_confidence or self._min_confidence == 1:
            rivals = " or ".join(f"{c.category} ({c.probability:.2f})" for c in candidates[:2])
            doubt = f"unsure of the category: {rivals}; an answer needs {self._min_confidence:.2f}"
        embedding = self._embedder.pack(text, vector)
        screening = screen(ticket, lambda pieces: self._kinds.read(pieces, [embedding]))
        concerns = screening.concerns + ([doubt] if doubt else [])
        if slug(best.category) in self._never_answer:
            concerns.append(f"the category {best.category} is never answered")
        return Label(
            category=best.category,
            confidence=best.probability,
            priority=urgency.priority(self._usual.get(slug(best.category), "normal"), text),
            candidates=candidates,
            category_count=len(names),
            concerns=concerns,
            doubt=doubt,
            embedding=embedding,
            needs_nobody=screening.needs_nobody,
            vouched=self._vouched(best.category, vector),
        )

    def _vouched(self, category: str, vector: Vectors) -> list[str]:
        """Among several articles, a category does not say which one answers."""
        names = self._articles.get(slug(category), [])
        if self._min_likeness is None or len(names) != 1:
            return []
        return names if self._model.likeness(vector, category) >= self._min_likeness else []
