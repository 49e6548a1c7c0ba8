"""The steering page's examples of changing and forking a run."""

from subagents import open_supervisor
from tests.support.manual import defined_in
from tests.support.provider import Provider, Reply


async def test_the_watchdog_escalates_a_run(tmp_path):
    def respond(request):
        missing = {"path": f"missing{len(request.results)}"}
        return (
            "Found" if request.model == "strong" else Reply(calls=[("read", missing)], delay=0.05)
        )

    with_watchdog = defined_in("steering.md#Updating")["with_watchdog"]
    with Provider(respond) as provider:
        config = provider.config("weak", "strong")
        config["agents"]["defaults"]["workspace"] = str(tmp_path)
        outcome = await with_watchdog(config, "Find it", "lab/strong")
    assert (outcome.result, outcome.model) == ("Found", "lab/strong")
    assert provider.models[:2] == ["weak", "weak"]
    assert "Updated model from lab/weak to lab/strong" in outcome.notes


async def test_a_fork_compares_two_models():
    looked = []

    async def look():
        looked.append(True)
        return "a clue"

    def respond(request):
        return (
            f"{request.model}: {request.results[0]}"
            if request.results
            else Reply(calls=[("look", {})])
        )

    compare = defined_in("steering.md#Seeing and repeating")["compare"]
    with Provider(respond) as provider:
        async with open_supervisor(provider.config("a", "b", "c"), tools=[look]) as supervisor:
            results = await compare(await supervisor.requester().spawn("Who?"), ["lab/b", "lab/c"])
    assert (results, looked) == ({"lab/b": "b: a clue", "lab/c": "c: a clue"}, [True])


def test_the_first_example_redirects_a_run(capsys):
    defined_in("steering.md#Redirecting a run")
    assert capsys.readouterr().out == "Go by train.\n"
