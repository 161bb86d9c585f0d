// A ticket that triage has left to a person.

import { path } from "../core/api.js";
import { h } from "../core/dom.js";
import { draft } from "../core/drafts.js";
import { sentence } from "../core/format.js";
import { link, runLink } from "../core/links.js";
import { live } from "../core/live.js";
import { badge, card, field, notice, problem } from "../parts/basics.js";
import { whenRead } from "../parts/lists.js";
import { answering, MAIN } from "./answer.js";
import { followUpWarning, replacement } from "./follow-ups.js";

const MAX_REPLY_CHARACTERS = 16000;

export const isEscalation = ({ context, approval, answer_schema }) =>
  !approval &&
  Boolean(
    context?.ticket?.id &&
      context.resolution &&
      Array.isArray(context.evidence) &&
      answer_schema.properties?.action,
  );

export function escalation(asked) {
  const { ticket, resolution, run_id } = asked.context;
  const answer = answering(asked, `ticket ${ticket.id}`);
  const [reply, category] = [
    draft(`reply ${asked.id}`, resolution.reply ?? ""),
    draft(`category ${asked.id}`),
  ];
  const withCategory = (ruling) => ({ ...ruling, category: category.text.trim() || undefined });
  function ruling() {
    if (!reply.text.trim()) throw new Error("Write a reply, or choose Reject.");
    return withCategory(
      reply.isEdited ? { action: "edit", reply: reply.text } : { action: "approve" },
    );
  }
  const verb = !resolution.reply ? "Send" : reply.isEdited ? "Send your edit" : "Approve";
  const target = `ticket ${ticket.id}${ticket.requester ? `, to ${ticket.requester}` : ""}`;
  const effect = `The reply goes on ${target}. Reject posts nothing.`;
  const box = {
    ...reply.attributes,
    rows: 6,
    ondraw: growToFit,
    maxlength: MAX_REPLY_CHARACTERS,
    readonly: answer.isSent,
    "aria-keyshortcuts": "e",
  };
  return {
    answer,
    title: ticket.subject || `Ticket ${ticket.id}`,
    lead: resolution.reason && reasons(resolution.reason),
    warning: asked.state === "open" && followUpWarning(asked),
    facts: {
      Ticket: h("a", { href: link(["runs"], { search: ticket.id }) }, ticket.id),
      Customer: ticket.requester,
      Priority: badge(resolution.priority),
      Category:
        resolution.category && `${resolution.category} (${percent(resolution.confidence)} sure)`,
      Runs: [
        run_id && [h("a", { href: runLink(run_id) }, "Triage"), ", "],
        h("a", { href: runLink(asked.run_id, asked.capability) }, "Review"),
      ],
    },
    evidence: evidence(asked.context),
    controls: [
      field("Reply", h("textarea", box), !resolution.reply && "There is no draft for this ticket."),
      asked.answer_schema.properties.category && categoryField(asked, category, answer.isSent),
    ],
    buttons: [
      answer.button(verb, ruling, {
        ...MAIN,
        note: "The answer is taken. Its page shows when the reply is posted.",
      }),
      answer.button("Reject", () => withCategory({ action: "reject" }), { kind: "danger" }),
    ],
    help: [h("p.soft.small", effect), keys()],
    ending: () => ending(asked, reply),
  };
}

function keys() {
  const hints = { e: "edit", c: "category", "Ctrl+Enter": "post the reply", Esc: "leave the box" };
  return h(
    "p.row.soft.small.wide",
    Object.entries(hints).map(([key, use]) => h("span", h("kbd", key), ` ${use}`)),
  );
}

/** Triage joins them with semicolons, and one of them has a semicolon of its own. */
function reasons(joined) {
  const each = String(joined).split(/; (?!an answer needs)/);
  return h(
    "div",
    h("h3", "Why it needs you"),
    h(
      "ul",
      each.map((text) => h("li", sentence(text))),
    ),
  );
}

/** Nobody should approve the part of a reply that a scroll bar has hidden. For older browsers. */
function growToFit(box) {
  if (box.scrollHeight > box.clientHeight) box.style.height = `${box.scrollHeight + 4}px`;
}

const percent = (share) => `${Math.round(share * 100)}%`;

function evidence({ ticket, evidence, earlier = [] }) {
  const article = ({ title, passages = [] }) =>
    h(
      "details",
      h("summary", title),
      passages.map(({ text }) => h("p.prose.soft.small.passage", text)),
    );
  return [
    earlier.length > 0 &&
      card(
        "Earlier on this ticket",
        earlier.map(({ text, reason }) => [
          h("p.prose", text),
          reason && h("p.soft.small", `Escalated: ${reason}`),
        ]),
      ),
    card("The customer wrote", h("p.prose.message", ticket.body || ticket.subject)),
    evidence.length > 0 && card("Articles found", evidence.map(article)),
  ];
}

function categoryField({ context }, category, isSent) {
  const names = (context.candidates ?? []).map((each) => each.category);
  const typed = category.text.trim();
  const box = {
    ...category.attributes,
    list: "categories",
    maxlength: 200,
    autocomplete: "off",
    readonly: isSent,
    "aria-keyshortcuts": "c",
  };
  const help =
    typed && !names.includes(typed)
      ? "That is not one of the suggestions. It is kept exactly as typed, so check its spelling."
      : names.length > 1 && `Also likely: ${names.slice(1).join(", ")}`;
  return [
    field(
      "Correct the category (optional)",
      h("input", { ...box, placeholder: context.resolution.category }),
      help,
    ),
    h(
      "datalist",
      { id: "categories" },
      names.map((name) => h("option", { value: name })),
    ),
  ];
}

function ending(asked, reply) {
  const ruling = asked.answer?.value;
  const text =
    ruling && ruling.action !== "reject" && (ruling.reply ?? asked.context.resolution.reply);
  const review = live(path`runs/${asked.run_id}`, { capability: asked.capability }, { seconds: 1 });
  const unposted = ruling
    ? "Rejected: nothing was posted to the customer."
    : "Nothing was posted to the customer.";
  const unsent = reply.isEdited && reply.text !== ruling?.reply && reply.text;
  const withdrawal = asked.state === "withdrawn" && review.data?.detail;
  // What became of it comes after the reply, where the buttons were.
  return [
    text && h("p.prose.draft", text),
    ruling?.category && h("p", `The category was corrected to ${ruling.category}.`),
    text ? whenRead(review, posting) : notice(unposted, withdrawal && ` ${sentence(withdrawal)}`),
    asked.state === "withdrawn" && h("p", replacement(asked, unsent)),
    unsent && [h("h3", "Your text, which was not sent"), h("p.prose.draft", unsent)],
  ];
}

/** An answer that has been taken is not yet a reply that has been posted. */
function posting({ result, status, detail, run_id, capability }) {
  const more = h("a", { href: runLink(run_id, capability) }, "See the review");
  if (!result)
    return notice(
      "The reply has not been posted yet",
      status === "held" ? [`: ${sentence(detail)} `, more] : "…",
    );
  // A follow-up cancels the review, which still posts what a person had decided.
  if (status === "cancelled")
    return notice(
      "The review was cancelled after this answer. Its timeline shows whether the reply was posted. ",
      more,
    );
  if (result.error)
    return problem(
      "The reply may not have been posted: ",
      sentence(result.error.message),
      " ",
      more,
    );
  const { written, reason } = result.output?.receipt ?? {};
  if (written === "reply")
    return h("p.success", { role: "status" }, "The reply was posted to the helpdesk.");
  return problem("The reply was not sent to the customer. ", reason && sentence(reason), " ", more);
}
