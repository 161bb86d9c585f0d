// What every kind of question has: the answer's buttons, and how an answer stands.

import { isAccepted, latestIn, perform } from "../core/actions.js";
import { path, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { draft } from "../core/drafts.js";
import { link } from "../core/links.js";
import { field } from "../parts/basics.js";
import { actionButton } from "../parts/buttons.js";
import { outcomeIn, pendingActions, pendingElsewhere, pendingNotices } from "../parts/outcomes.js";

export const answerSlot = (id) => `answer ${id}`;

export function answering(question, about) {
  const { id } = question;
  const [slot, comment] = [answerSlot(id), draft(`comment ${id}`)];
  const others = pendingElsewhere({ subject: id });
  const cancels = pendingActions({ subject: question.run_id, action: "cancel" });
  const isSent = isAccepted(latestIn(slot) ?? {});
  const url = withQuery(path`inbox/${id}/answer`, { wait: 0 });
  return {
    /** Whether an answer from this tab is with the mesh. */
    isSent,
    outcome: outcomeIn(slot),
    /** For the top of the page, so that nobody writes a reply for nothing. */
    warning: question.state === "open" && [
      pendingNotices(others, () => "answer this"),
      pendingNotices(cancels, () => "cancel the run that asks this"),
    ],
    isTaken: isSent || others.length > 0,
    comment: field(
      "Comment (optional)",
      h("input", { ...comment.attributes, maxlength: 500, readonly: isSent }),
    ),
    /** `read` gives the answer as it is when the button is pressed. */
    button(text, read, { note, ...manner }) {
      const press = () =>
        perform({
          slot,
          verb: text,
          about,
          note,
          href: link(["inbox", id]),
          url,
          body: { value: read(), comment: comment.text || null },
        });
      return actionButton(slot, text, press, { ...manner, isOff: isSent || others.length > 0 });
    },
  };
}

/** Enter in a one-line box would press the first button, and send a reply that nobody chose to. */
export const answerForm = (...children) =>
  h(
    "form.card",
    {
      onkeydown: (event) =>
        event.key === "Enter" && event.target.matches("input") && event.preventDefault(),
    },
    h("h2", "Your answer"),
    children,
  );

export const MAIN = { kind: "primary", name: "main", shortcut: "Control+Enter", submits: true };
