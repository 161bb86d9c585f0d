import asyncio
import csv
import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from callmesh.errors import SetupError
from callmesh.testing import Mesh
from callmesh_triage.capabilities import Ticket, classify
from callmesh_triage.classifier import reloading
from callmesh_triage.classifier.kinds import Kinds
from callmesh_triage.classifier.labelling import Classifier
from callmesh_triage.classifier.learning import learn, thin_out
from callmesh_triage.classifier.lessons import Lesson, lessons_from_articles, lessons_from_files
from callmesh_triage.classifier.long_texts import with_their_parts
from callmesh_triage.classifier.prepare import Sources, prepare
from callmesh_triage.classifier.service import service
from callmesh_triage.common import urgency

BANKING = Path(__file__).parents[4] / "shared/data/banking77/train.csv"
PETS = ["my dog barks at night", "the cat will not eat", "puppy training tips", "my parrot is ill"]
CARS = ["the engine will not start", "flat tyre", "my brakes squeal", "oil leak under the car"]


@pytest.fixture
def label(embedder, cache):
    kinds = Kinds([], embedder, cache, print)

    def label(lessons, *texts, articles=(), never_answer=()):
        model = learn([Lesson(*each) for each in lessons], embedder, cache, print)
        classifier = Classifier(model, kinds, embedder, articles, 0.7, never_answer)
        return classifier.label([Ticket(id="T-1", body=text) for text in texts])

    return label


def test_two_categories_with_odd_names(label):
    lessons = [(text, "Pets & 🐕?\0") for text in PETS] + [(text, "../007") for text in CARS]
    pet, car = label(lessons, "my kitten is not eating", "the car's engine is leaking oil")
    assert (pet.category, car.category) == ("Pets & 🐕?\0", "../007")
    assert sum(each.probability for each in pet.candidates) == pytest.approx(1, abs=0.002)
    assert pet.concerns == car.concerns == []


@pytest.mark.parametrize("others", [1, 4])
def test_a_category_with_one_example_is_learnt(label, others):
    lessons = [(text, "pets") for text in PETS[:others]] + [
        (text, "cars") for text in CARS[:others]
    ]
    [found] = label([*lessons, ("how do I bake bread", "food")], "baking a loaf of bread")
    assert found.category == "food"


def test_examples_without_words_do_not_stop_training(label):
    [found] = label([("???", "puzzled"), ("!!!", "angry")], "???")
    assert found.category == "puzzled"


def test_labels_that_mean_nothing_give_low_confidence(label):
    chance = random.Random(0)
    lessons = [(f"{text} {n}", chance.choice("abc")) for text in PETS + CARS for n in range(12)]
    for found in label(lessons, *PETS, *CARS):
        assert found.confidence < 0.6
        assert "unsure of the category" in found.concerns[-1]


def test_a_folder_without_example_questions_is_learnt_from_its_text(label, hosting):
    found = label(
        lessons_from_articles(hosting),
        "I want my money back for the plan I bought",
        "I forgot my password",
        articles=hosting,
    )
    assert [(each.category, each.priority, each.concerns) for each in found] == [
        ("refunds", "high", []),
        ("password", "normal", []),
    ]


def test_a_folder_of_one_article_has_one_category(label, hosting):
    [found] = label(lessons_from_articles(hosting[:1]), "anything")
    assert (found.category, found.confidence) == ("invoices", 1)


@pytest.mark.skipif(not BANKING.exists(), reason="needs BANKING77 in ../shared")
def test_confidence_matches_accuracy_on_held_out_messages(label):
    with BANKING.open(newline="") as file:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    rows = [row for row in rows if "transfer" in row[1]]  # topics that are easily confused
    random.Random(0).shuffle(rows)
    held = rows[150:550]
    found = label(rows[:150], *(text for text, _ in held))
    right = np.array([each.category == row[1] for each, row in zip(found, held, strict=True)])
    confidence = np.array([each.confidence for each in found])
    bins = np.minimum(confidence * 5, 4).astype(int)
    assert right.mean() > 0.75
    assert np.abs(np.bincount(bins, confidence - right)).sum() / len(held) < 0.06


def test_thinning_out_spares_rare_categories():
    lessons = [Lesson(f"text {n}", "common") for n in range(100)]
    lessons += [Lesson("a", "rare"), Lesson("b", "rare")]
    assert Counter(lesson.category for lesson in thin_out(lessons, 10)) == {"common": 8, "rare": 2}


@pytest.mark.parametrize(
    ("usual", "text", "expected"),
    [
        ("low", "Where are you?", "low"),
        ("normal", "Please fix this ASAP", "high"),
        ("low", "My laptop was stolen", "high"),
        ("low", "URGENT: we were hacked", "urgent"),
        ("urgent", "An emergency", "urgent"),
        ("normal", "It isn\N{RIGHT SINGLE QUOTATION MARK}t urgent", "low"),
        ("normal", "It was not stolen, only mislaid", "normal"),
        ("normal", "No rush, but it looks like fraud", "high"),
    ],
)
def test_priority_follows_the_category_and_the_words(usual, text, expected):
    assert urgency.priority(usual, text) == expected


def test_a_category_that_is_never_answered_goes_to_a_person(label):
    lessons = [(text, "Pet care") for text in PETS] + [(text, "cars") for text in CARS]
    pet, car = label(lessons, PETS[0], CARS[0], never_answer=["pet_care"])
    assert (pet.concerns, car.concerns) == (["the category Pet care is never answered"], [])


@pytest.mark.parametrize("live_file", [0, 1])
def test_the_harder_file_sets_the_confidence(label, live_file):
    """The words tell the category in the tidy file, and tell nothing in the live one."""
    chance, texts = random.Random(0), [(t, "pets") for t in PETS] + [(t, "cars") for t in CARS]
    tidy = [(f"{text} {n}", name, 1 - live_file) for text, name in texts for n in range(60)]
    live = [
        (f"{text} {n}", chance.choice(["pets", "cars"]), live_file)
        for text, _ in texts
        for n in range(60, 70)
    ]
    unseen = [f"{text} {n}" for text, _ in texts for n in range(70, 75)]
    apart, mixed = (
        np.mean([each.confidence for each in label(lessons, *unseen)])
        for lessons in (tidy + live, [lesson[:2] for lesson in tidy + live])
    )
    assert apart < 0.7 < mixed


@pytest.mark.parametrize("rows", ["", "7,my bill,Billing\n"], ids=["none yet", "one"])
def test_corrections_are_learnt_beside_a_file_with_other_columns(tmp_path, monkeypatch, rows):
    monkeypatch.setenv("CALLMESH_TRIAGE_TEXT_COLUMN", "Msg")
    monkeypatch.setenv("CALLMESH_TRIAGE_CATEGORY_COLUMN", "Queue")
    (tmp_path / "a.csv").write_text("Msg,Queue\ninvoice,Billing\nvpn,Tech\n")
    (tmp_path / "b.csv").write_text(f'"id","text","category"\r\n{rows}')
    lessons = lessons_from_files([tmp_path / "a.csv", tmp_path / "b.csv"], print)
    assert [each.text for each in lessons] == ["invoice", "vpn", *(["my bill"] if rows else [])]


def test_a_later_file_corrects_an_earlier_one(tmp_path):
    (tmp_path / "a.csv").write_text("text,category\nmy bill,Billing\nlog in,Billing\nvpn,Tech\n")
    (tmp_path / "b.csv").write_text("text,category\nlog in,tech\nPIN 1234 fails,Crads\n")
    said = []
    assert lessons_from_files([tmp_path / "a.csv", tmp_path / "b.csv"], said.append) == [
        ("my bill", "Billing", 0),
        ("vpn", "Tech", 0),
        ("log in", "Tech", 1),
        ("PIN [PIN] fails", "Crads", 1),
    ]
    assert said == [f"{tmp_path / 'b.csv'} adds the categories: Crads"]


@pytest.fixture
def own_data(tmp_path, monkeypatch, hosting_folder):
    rows = [f"{text},pets" for text in PETS] + [f"{text},cars" for text in CARS]
    (tmp_path / "train.csv").write_text("\n".join(["text,category", *rows]))
    monkeypatch.setenv("CALLMESH_TRIAGE_TRAIN", str(tmp_path / "train.csv"))
    monkeypatch.setenv("CALLMESH_TRIAGE_KNOWLEDGE", str(hosting_folder))
    monkeypatch.setenv("CALLMESH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "train.csv"


def test_prepare_trains_again_only_when_the_examples_change(own_data):
    first, again, changed = [], [], []
    prepare(first.append)
    own_data.touch()
    prepare(again.append)
    own_data.write_text(own_data.read_text() + "\nmy hamster escaped,pets")
    prepare(changed.append)
    assert first[:2] == ["Indexing 5 articles", "Embedding 8 examples for the classifier"]
    assert again == []
    assert changed[0] == "Embedding 9 examples for the classifier"


def test_a_labelled_ticket_vouches_for_its_categorys_article(own_data, embedder, monkeypatch):
    own_data.write_text("text,category\nthe magic word has slipped my mind,password\npay,refunds\n")
    texts = "The magic word slipped my mind", "Wizards cast spells"
    tickets = [Ticket(id="T-1", body=text) for text in texts]
    assert Sources(print).classifier(embedder, print).label(tickets)[0].vouched == []
    monkeypatch.setenv("CALLMESH_TRIAGE_NEVER_ANSWER", "refunds")
    near, far = Sources(print).classifier(embedder, print).label(tickets)
    assert (near.category, near.vouched) == ("password", ["password"])
    assert (far.category, far.vouched) == ("password", [])


def test_the_end_of_a_long_text_counts(embedder):
    start = "I am writing to you once more about the matter that we discussed. " * 20
    texts = [start + ending * 50 for ending in ("My dog is barking. ", "The engine stalls. ")]
    starts = embedder.embed(texts)
    dog, engine = with_their_parts(texts, starts, embedder) @ embedder.embed(["dog"])[0]
    assert starts[0] @ starts[1] > 0.999
    assert dog > engine + 0.03


async def test_a_worker_takes_up_a_new_model_and_outlasts_a_bad_file(own_data, monkeypatch, caplog):
    monkeypatch.setattr(reloading, "CHECK_SECONDS", 0.05)
    corrections, ticket = own_data.with_name("more.csv"), Ticket(id="T-1", body="baking a loaf")
    corrections.write_text("text,category\nmy hamster escaped,pets\n")
    monkeypatch.setenv("CALLMESH_TRIAGE_TRAIN", f"{own_data}{os.pathsep}{corrections}")
    async with Mesh(service) as mesh:

        async def category():
            await asyncio.sleep(0.05)
            return (await mesh.call(classify, ticket)).category

        corrections.write_text("")
        while "The model in use is kept" not in caplog.text:
            assert await category() in ("pets", "cars")
        corrections.write_text("text,category\nhow do I bake bread,food\n")
        while await category() != "food":
            pass
        assert not mesh.dead_letters
        assert not [event for event in mesh.events if event.kind == "retrying"]


def test_a_prepared_worker_does_not_load_scikit_learn(own_data):
    prepare(print)
    code = (
        "import sys; from callmesh_triage.classifier.service import classifier;"
        "next(classifier.opener()); sys.exit('sklearn' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("TRAIN", "nowhere.csv", "nowhere.csv is not a file"),
        ("KNOWLEDGE", "nowhere", "nowhere is not a folder"),
        ("SCREENING", "nowhere.csv", "nowhere.csv is not a file"),
        ("NEVER_ANSWER", "age_limit, card_arival", "'card_arival'.*did you mean 'card_arrival'"),
        ("EMBEDDING_MODEL", "./nowhere", "nowhere is not a folder"),
        ("MIN_CONFIDENCE", "70%", "MIN_CONFIDENCE must be a number from 0 to 1"),
        ("MIN_RELEVANCE", "nan", "MIN_RELEVANCE must be a number from 0 to 1"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv(f"CALLMESH_TRIAGE_{name}", value)
    with pytest.raises(SetupError, match=message):
        prepare(print)


@pytest.mark.parametrize(
    ("count", "message"), [(1, "at least two categories"), (1001, "has 1,001 categories")]
)
def test_a_training_file_needs_a_usable_number_of_categories(own_data, count, message):
    own_data.write_text("text,category\n" + "".join(f"hello {n},c{n}\n" for n in range(count)))
    with pytest.raises(SetupError, match=message):
        prepare(print)
