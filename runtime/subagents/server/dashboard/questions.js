// Open questions, to approve, deny or answer. The same card shows in their list and in a run.

import { act } from "./actions.js";
import { link } from "./address.js";
import { loadPage } from "./paging.js";
import { nameFor } from "./runs.js";
import { get, pathOf, post } from "./server.js";
import { button, byId, date, dotted, element, showEach } from "./text.js";

const MOST = 100;

export async function countQuestions() {
  const { questions } = await get("questions", { limit: MOST });
  return questions.length === MOST ? `${MOST}+` : questions.length || "";
}

export async function loadQuestions(place) {
  const [questions, offerPages] = await loadPage(place, "questions", "questions");
  return () => {
    showQuestions(byId("open-questions"), questions, { withRun: true });
    offerPages(byId("question-pager"), byId("open-questions"));
  };
}

export function showQuestions(list, questions, { withRun = false } = {}) {
  showEach(list, questions, ({ id }) => id, (question) => makeCard(question, withRun));
}

function makeCard(question, withRun) {
  const isApproval = question.kind === "approval";
  const card = element("article", "item question");
  const controls = element("form", "actions");
  const hint = isApproval ? "Reason to deny" : "Your answer";
  const field = Object.assign(element("input", ""), { placeholder: hint, ariaLabel: hint });
  const settle = (action, body) =>
    act(card, async () => {
      const { settled } = await post(pathOf("questions", question.id, action), body);
      controls.hidden = true;
      return settled ? "Sent." : "Too late: it was already settled, or had expired.";
    });

  if (isApproval) {
    controls.append(button("Approve", () => settle("approve"), "primary"), field, element("button", "danger", "Deny"));
    card.append(element("p", "label", `May it call ${question.tool}?`), element("pre", "", argumentsOf(question)));
  } else {
    const choices = question.choices.map((text) => button(text, () => settle("answer", { text })));
    field.required = true;
    controls.append(...choices, field, element("button", "primary", "Answer"));
    card.append(element("p", "label words", question.text));
  }
  controls.onsubmit = (event) => {
    event.preventDefault();
    if (isApproval) settle("deny", { reason: field.value });
    else settle("answer", { text: field.value });
  };
  const about = element("p", "small", dotted(question.tenant, `Expires ${date(question.expires_at)}`));
  if (withRun) about.prepend(link({ run: question.run_id }, "", nameFor(question.run_id)), " · ");
  card.append(about, controls, Object.assign(element("p", "notice"), { role: "status" }));
  return card;
}

// What is approved must be what is seen, so characters that hide or reorder text are spelled out.
function argumentsOf(question) {
  const spell = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return question.arguments_text.replace(/[\p{Cf}\p{DI}\p{Zl}\p{Zp}\x7f-\x9f]/gu, spell);
}
