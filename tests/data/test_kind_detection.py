import pytest

from purestep.data.kind_detection import detect_kind
from purestep.data.tables.reading_settings import ReadingSettings
from tests.support import cli, write_images


@pytest.mark.parametrize(
    ("column", "kind"),
    [("class", "labels"), ("caption", "captions"), ("answer", "questions"), ("solution", "questions")],
)
def test_a_prompt_without_an_answer_is_a_question_only_if_nothing_else_fits(column, kind, tmp_path):
    rows = [f"{name},a prompt,text {index % 2}" for index, name in enumerate(write_images(tmp_path, 4))]
    (tmp_path / "data.csv").write_text("\n".join([f"image,prompt,{column}", *rows]))
    assert cli("inspect", tmp_path, "--json").json["kind"] == kind


@pytest.mark.parametrize("column", ["solution", "teacher's solution"])
def test_prompts_beside_any_other_column_are_questions_without_a_doubt(column, tmp_path):
    rows = [f"{name},a prompt,text" for name in write_images(tmp_path, 4)]
    (tmp_path / "data.csv").write_text("\n".join([f"image,prompt,{column}", *rows]))
    kind, annotations = detect_kind(tmp_path / "data.csv", ReadingSettings())
    assert (kind.name, annotations.plan.doubts) == ("questions", [])
