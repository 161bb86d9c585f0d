// Folds a run's events into its calls, and the attempts of each.

// A run that continues as new makes calls without end, so only its latest are kept.
const MAX_EARLIER_CALLS = 50;

export class Tree {
  calls = new Map();
  /** What was said, in order: `{call, kind, execution, text}`. */
  passages = [];
  reviews = [];
  plan = null;
  isComplete = false;

  constructor(rootId, rootName) {
    Object.assign(this, { rootId, rootName });
  }

  get root() {
    return this.calls.get(this.rootId);
  }

  /** Each call after the one that made it, with how deep it is. */
  *inOrder(call = this.root, depth = 0) {
    if (!call) return;
    yield [call, depth];
    for (const child of call.children) yield* this.inOrder(child, depth + 1);
  }

  add(event) {
    const call = this.#callOf(event);
    // What was said before someone stopped it is no false start.
    if (event.supersedes && event.failure?.kind !== "cancelled") this.#takeBack(call, event);
    if (event.kind === "step") this.#step(call, event);
    if (event.superseded) return;
    if (event.text && ["token", "thinking", "progress", "asked"].includes(event.kind))
      this.#say(call, event);
    if (event.data?.review) this.reviews.push(event.data.review);
    if (Array.isArray(event.data?.plan) && (!this.plan || this.plan.call === call))
      this.plan = { call, tasks: event.data.plan };
    call.isModel ||= Boolean(event.input?.startsWith('{"messages":'));
    if (event.kind === "called")
      Object.assign(call, { status: "queued", input: event.input, ended: null, failure: null });
    else if (event.kind === "continued") this.#continue(call, event);
    else if (event.kind === "started") this.#start(call, event);
    else if (!call.ended) this.#change(call, event);
  }

  #callOf(event) {
    if (!this.calls.has(event.call_id)) {
      // The first events of a run that lasts are long gone.
      if (event.parent === this.rootId && !this.root)
        this.#callOf({ call_id: this.rootId, capability: this.rootName, at: event.at }).status =
          "running";
      const parent = event.call_id === this.rootId ? null : this.calls.get(event.parent);
      const call = {
        id: event.call_id,
        name: event.capability,
        called: event.at,
        status: "queued",
      };
      this.calls.set(
        call.id,
        Object.assign(call, {
          parent,
          /** How often it has continued as new, and how often its caller had. */
          continued: 0,
          round: parent?.continued ?? 0,
          children: [],
          attempts: [],
          passages: [],
          steps: new Map(),
          uses: new Map(),
        }),
      );
      parent?.children.push(call);
    }
    return this.calls.get(event.call_id);
  }

  #continue(call, event) {
    Object.assign(call, { continued: event.data?.times ?? call.continued + 1, passages: [] });
    if (!call.ended) call.status = "running";
    call.steps.clear();
    call.uses.clear();
    for (const child of call.children.splice(0, call.children.length - MAX_EARLIER_CALLS)) {
      for (const [below] of this.inOrder(child)) this.calls.delete(below.id);
      call.keptSince = call.children[0].called;
    }
    this.passages = this.passages.filter(
      (each) => each.call !== call && this.calls.has(each.call.id),
    );
    this.reviews = this.reviews.slice(-MAX_EARLIER_CALLS);
  }

  #start(call, event) {
    call.name = event.capability;
    // An agent's events travel apart from its caller's, so its start can come after its end.
    const known = call.attempts.find(
      (attempt) => attempt.number === event.attempt && attempt.began == null,
    );
    if (known) known.began = event.at;
    else if (!call.ended)
      call.attempts.push({
        number: event.attempt,
        execution: event.execution,
        began: event.at,
        status: "running",
      });
    if (!call.ended && !known) call.status = "running";
  }

  #change(call, event) {
    const { kind, failure } = event;
    const status = !failure ? "completed" : failure.kind === "cancelled" ? "cancelled" : "failed";
    if (kind === "ended" || (failure && ["retrying", "held"].includes(kind))) {
      const open = call.attempts.find((attempt) => !attempt.ended);
      const ending = { ended: event.at, status, failure };
      open ? Object.assign(open, ending) : call.attempts.push({ number: event.attempt, ...ending });
    }
    if (kind === "ended")
      Object.assign(call, {
        status,
        failure,
        ended: event.at,
        output: event.output,
        usage: event.usage,
      });
    else if (kind === "asked")
      Object.assign(call, { status: "waiting", question: event.data?.question });
    else if (["resumed", "answered"].includes(kind)) call.status = "running";
    else if (["retrying", "held", "parked", "paused"].includes(kind))
      Object.assign(call, { status: kind, failure });
  }

  // A step stands whatever becomes of its execution. A later one replays it, and adds no row.
  #step(call, { execution, text, at, data, output }) {
    const number = (call.uses.get(`${execution} ${text}`) ?? 0) + 1;
    call.uses.set(`${execution} ${text}`, number);
    if (data?.replayed && call.steps.has(`${number} ${text}`)) return;
    const began = at - (data?.seconds ?? 0);
    call.steps.set(`${number} ${text}`, { name: text, began, ended: at, output });
  }

  #say(call, { kind, execution, text }) {
    const last = call.passages.at(-1);
    if (last?.kind === kind && last.execution === execution && ["token", "thinking"].includes(kind))
      last.text += text;
    else {
      call.passages.push({ call, kind, execution, text });
      this.passages.push(call.passages.at(-1));
    }
  }

  #takeBack(call, event) {
    const stands = (passage) =>
      passage.call !== call || !event.supersedes.includes(passage.execution);
    call.passages = call.passages.filter(stands);
    this.passages = this.passages.filter(stands);
    for (const attempt of event.execution ? call.attempts : []) {
      if (!attempt.ended && event.supersedes.includes(attempt.execution))
        Object.assign(attempt, { ended: event.at, status: "lost" });
    }
  }
}
