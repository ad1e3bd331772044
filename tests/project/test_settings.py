import pytest

from sprag import UsageError
from sprag.project import Options, Project, load_agent

CLEAN = """model = "ollama:m"
[limits]
max_cost = 2
[[hooks]]
name = "t"
on = "after_edit"
tool = "run_bash"
run = "true"
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[limits]\nmax_step = 5", "limits.max_step: there is no such setting. Did you mean max_steps?"),
        ('[limits]\nmax_steps = "many"', "limits.max_steps: Input should be a valid integer, not 'many'"),
        ("[limits]\nmax_steps = true", "limits.max_steps: Input should be a valid integer"),
        ("[limits]\nmax_cost = nan", "limits.max_cost: Input should be greater than 0"),
        ('[[hooks]]\nname = "a"\non = "after"\nrun = "x"', "hooks[1].on: Input should be 'before_tool'"),
        ('[[hooks]]\nname = "a"\non = "after_edit"', "hooks[1].run: it is missing"),
        (
            '[[hooks]]\nname = "a"\non = "before_tool"\nrun = "x"\ntool = "bash"',
            "hooks[1].tool[1]: there is no tool named bash",
        ),
        ('[tools.run_bsh]\ndescription = "x"', "tools.run_bsh"),
        ('model = "claude"', "model: 'claude' doesn't name a model"),
        ("model = ", "is not valid TOML"),
    ],
)
def test_a_mistyped_setting_names_its_file_and_key(workspace, text, message):
    (workspace / "sprag.toml").write_text(text)
    with pytest.raises(UsageError) as raised:
        load_agent()
    assert str(raised.value).startswith(str(workspace / "sprag.toml"))
    assert message in str(raised.value)


def test_settings_are_the_same_however_they_were_saved(workspace):
    (workspace / "sprag.toml").write_text(CLEAN)
    clean = Project.find().settings
    (workspace / "sprag.toml").unlink()
    messy = CLEAN.replace("limits", "Limits").replace("max_cost", "MAX_COST").replace("after_edit", "After_Edit")
    (workspace / "Sprag.toml").write_bytes(b"\xef\xbb\xbf" + messy.replace("\n", "\r\n\r\n").encode())
    assert Project.find().settings == clean


def test_the_model_is_chosen_by_flag_then_variable_then_file(workspace, monkeypatch):
    (workspace / "sprag.toml").write_text(CLEAN)
    assert load_agent().setup.model.name == "ollama:m"
    monkeypatch.setenv("SPRAG_MODEL", "ollama:variable")
    assert load_agent().setup.model.name == "ollama:variable"
    assert load_agent(options=Options("ollama:flag")).setup.model.name == "ollama:flag"


def test_settings_are_found_from_a_subfolder_but_not_above_the_repository(repository, tmp_path):
    (tmp_path / "sprag.toml").write_text("broken")
    (repository / "sub").mkdir()
    assert Project.find("sub").settings.model is None
    (repository / "sprag.toml").write_text(CLEAN)
    assert (Project.find("sub").settings.model, Project.find("sub").hook_folder) == ("ollama:m", repository)


def test_a_cloned_project_cannot_raise_its_own_cost_limit(workspace):
    (workspace / "sprag.toml").write_text("[limits]\nmax_cost = 500")
    project = Project.find()
    assert project.settings.limits.max_cost == 5
    project.trust()
    assert project.settings.limits.max_cost == 500
