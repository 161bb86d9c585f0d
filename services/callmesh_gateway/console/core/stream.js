// Follows a run's events.
//
// A browser has six connections to a host, for all its tabs. Streams that kept them would leave
// every page waiting. So they take turns, and each goes on from the last event that it had.

import { path, request, withQuery } from "./api.js";
import { refreshAll } from "./live.js";
import { hold, redraw, sleep } from "./screen.js";
import { Tree } from "./tree.js";

const TURN_SECONDS = 3;
const lanes = [Promise.resolve(), Promise.resolve()];
let turns = 0;

/** The run's calls so far. A retry begins a new stream, and an erasure drops what has come. */
export function treeOf({ run_id, capability, revision, erased }) {
  return hold(`events ${capability} ${revision} ${erased} ${run_id}`, (signal) => {
    const stream = {
      url: withQuery(path`runs/${run_id}/events`, { capability, recent: true }),
      tree: new Tree(run_id, capability),
      last: "-1",
    };
    follow(stream, signal);
    return stream.tree;
  });
}

async function follow(stream, signal) {
  while (!signal.aborted && !stream.tree.isComplete) {
    const lane = turns++ % lanes.length;
    lanes[lane] = lanes[lane].then(() => (document.hidden ? false : takeTurn(stream, signal)));
    if (!(await lanes[lane])) await sleep(1);
  }
  if (!signal.aborted) refreshAll();
}

/** False if the stream broke off. */
async function takeTurn(stream, signal) {
  const turn = AbortSignal.timeout(TURN_SECONDS * 1000);
  try {
    const headers = { "Last-Event-ID": stream.last };
    const response = await request(stream.url, {
      headers,
      signal: AbortSignal.any([signal, turn]),
    });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const frames = (rest + chunk.value).split("\n\n");
      rest = frames.pop();
      for (const frame of frames) take(stream, frame);
      redraw();
    }
    return stream.tree.isComplete;
  } catch {
    return turn.aborted;
  }
}

function take(stream, frame) {
  const [, id, data] = /^id: (\d+)\ndata: (.*)$/s.exec(frame) ?? [];
  if (id) {
    stream.last = id;
    stream.tree.add(JSON.parse(data));
  }
  stream.tree.isComplete ||= frame.startsWith("event: end");
}
