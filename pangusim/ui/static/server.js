// Asking the server. An answer arrives as lines of JSON: any number with `progress`, then the answer itself.

import { settings, state } from "./state.js";

const running = new Map();
const refusal = (message, remedy) => ({ problems: [{ key: "", place: "", message, remedy }] });

// Dropping the connection is what stops the work on the server.
export function cancel(task) {
  running.get(task)?.abort();
  running.delete(task);
}

export const isRunning = (task) => running.has(task);

function bodyOf(options, files) {
  const request = JSON.stringify({ ...state, options });
  if (!files) return { body: request, headers: { "Content-Type": "application/json" } };
  const body = new FormData();
  body.append("request", request);
  for (const file of files) body.append("files", file);
  return { body };
}

async function lastMessage(response, onProgress) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "", message;
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      message = JSON.parse(line);
      if (message.progress) onProgress?.(...message.progress);
    }
  }
  return message;
}

// Run a task on the present scenario. It cancels the earlier request for the same task, which then gives null, so a
// slow answer never replaces a newer one.
export async function ask(task, { options = {}, files, onProgress } = {}) {
  cancel(task);
  if (JSON.stringify(state).length > settings.maxRequestBytes / 4) {
    return refusal("the scenario is too long to send", "undo the last edit");
  }
  if (files?.reduce((bytes, file) => bytes + file.size, 0) > settings.maxUploadBytes) {
    return refusal(`the upload is over the limit of ${settings.maxUploadBytes / 2 ** 20} MiB`, "cut a log to its start");
  }
  const controller = new AbortController();
  running.set(task, controller);
  let answer;
  try {
    const response = await fetch(`/api/${task}`, { method: "POST", signal: controller.signal, ...bodyOf(options, files) });
    if (response.ok) answer = await lastMessage(response, onProgress);
    else answer = refusal(`the server refused this (${response.statusText})`, "reload the page");
  } catch {
    answer = refusal("the server does not answer", "start `pangusim ui` again; the address keeps your scenario");
  }
  if (controller.signal.aborted) return null;
  running.delete(task);
  return answer;
}

// Like `ask`, with the progress bar and the Cancel button of the element `${name}-job`.
export async function askWithProgress(name, task, label, details = {}) {
  const job = document.getElementById(`${name}-job`), bar = job.querySelector("progress");
  bar.removeAttribute("value");
  job.querySelector("span").textContent = label;
  job.querySelector("button").onclick = () => cancel(task);
  job.hidden = false;
  const answer = await ask(task, { ...details, onProgress: (done, total) => total && (bar.value = done / total) });
  job.hidden = !isRunning(task);
  return answer;
}
