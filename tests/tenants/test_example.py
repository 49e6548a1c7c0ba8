"""The web service in the docs."""

import asyncio
import json
import runpy
from pathlib import Path

import httpx2

from tests.support.provider import Provider

EXAMPLE = Path(__file__).parents[2] / "docs/examples/tenant_service.py"


def test_two_customers_use_their_own_keys_and_see_their_own_jobs(tmp_path, monkeypatch):
    async def use(app):
        transport = httpx2.ASGITransport(app)
        async with (
            app.router.lifespan_context(app),
            httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http,
        ):
            for own, other in (("acme", "bolt"), ("bolt", "acme")):
                job = await http.post("/jobs", content="Say hello", headers={"x-customer": own})
                path = f"/jobs/{job.json()['id']}"
                assert (await http.get(path, headers={"x-customer": own})).json()["result"]
                assert (await http.get(path, headers={"x-customer": other})).status_code == 404

    with Provider() as provider:
        lab = {"baseUrl": provider.url, "api": "openai-completions", "models": [{"id": "m"}]}
        (tmp_path / "config.json").write_text(json.dumps({"models": {"providers": {"lab": lab}}}))
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("SUBAGENTS_CONFIG", "config.json")
        monkeypatch.setenv("ACME_LAB_KEY", "key-of-acme")
        monkeypatch.setenv("BOLT_LAB_KEY", "key-of-bolt")
        asyncio.run(use(runpy.run_path(str(EXAMPLE))["app"]))
    sent = [request.headers["authorization"] for request in provider.requests]
    assert sent == ["Bearer key-of-acme", "Bearer key-of-bolt"]
