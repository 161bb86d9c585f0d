// The buttons that pause, resume, cancel and retry a run.

import { perform } from "../core/actions.js";
import { path, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { runLink } from "../core/links.js";
import { actionButton } from "../parts/buttons.js";
import { confirmed } from "../parts/confirm.js";
import { outcomeIn, pendingElsewhere, pendingNotices } from "../parts/outcomes.js";

const GROUPS = { Pause: "pause", Resume: "pause", Cancel: "cancel", Retry: "retry" };

export const slotOf = (run, verb) => `${GROUPS[verb]} ${run.capability} ${run.run_id}`;

export function steer(run, verb, body) {
  const { run_id, capability, key } = run;
  const url = withQuery(path`runs/${run_id}/${verb.toLowerCase()}`, { capability });
  return perform({
    slot: slotOf(run, verb),
    verb,
    about: `run ${key ?? run_id}`,
    href: runLink(run_id, capability),
    url,
    body,
  });
}

export function steering(run) {
  const others = pendingElsewhere({ subject: run.run_id }).filter(
    ({ action, capability }) => action !== "start" && capability === run.capability,
  );
  const button = (verb, text, press, kind) =>
    actionButton(slotOf(run, verb), text, press, {
      kind,
      name: `${verb} ${run.revision}`,
      isOff: others.some(({ action }) => action === verb.toLowerCase()),
    });
  async function cancel() {
    const words = h(
      "p",
      "Every call below it is cancelled too. What it has done stays done, unless its own code undoes that.",
    );
    if (await confirmed(`Cancel run ${run.key ?? run.run_id}?`, words, "Cancel the run"))
      await steer(run, "Cancel");
  }
  const [isWorkflow, isOpen] = [run.kind === "workflow", !run.ended_at];
  const toggle = run.status === "paused" ? "Resume" : "Pause";
  return {
    buttons: !run.erased && [
      isWorkflow &&
        !run.parent &&
        run.result?.error &&
        button("Retry", "Retry from the failure", () =>
          steer(run, "Retry", { revision: run.revision }),
        ),
      isWorkflow &&
        isOpen &&
        (!run.cancelling || toggle === "Resume") &&
        button(toggle, toggle, () => steer(run, toggle)),
      isOpen && !run.cancelling && button("Cancel", "Cancel", cancel, "danger"),
    ],
    outcomes: [
      ["Pause", "Cancel", "Retry"].map((verb) => outcomeIn(slotOf(run, verb))),
      pendingNotices(others, ({ action }) => `${action} this run`),
    ],
  };
}
