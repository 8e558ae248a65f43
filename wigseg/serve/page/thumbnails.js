// The thumbnail list, with one item for each image session.

import { isAutomatic } from "./edit_history.js";

const STATE_LABELS = {
  done: "",
  waiting: "waiting",
  busy: "in progress",
  failed: "failed",
  empty: "empty",
  doubtful: "doubtful",
  corrected: "corrected",
};

/** Return a key of `STATE_LABELS`. A result is doubtful if its confidence is below `doubtfulThreshold`. */
export function getSessionState(session, doubtfulThreshold) {
  const { cutout } = session.images;
  if (session.fatalError) return "failed";
  if (!cutout) return session.progressMessage ? "busy" : "waiting";
  if (session.isEmpty) return "empty";
  if (!isAutomatic(cutout.edit)) return "corrected";
  return session.confidence < doubtfulThreshold ? "doubtful" : "done";
}

// Uses a canvas because an <img> would keep every cut-out decoded at full resolution.
async function drawThumbnail(canvas, { blob, width, height }) {
  const scale = Math.min(canvas.width / width, canvas.height / height);
  const [resizeWidth, resizeHeight] = [width, height].map((length) => Math.ceil(length * scale));
  const bitmap = await createImageBitmap(blob, { resizeWidth, resizeHeight, resizeQuality: "medium" });
  const context = canvas.getContext("2d");
  context.clearRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, (canvas.width - resizeWidth) / 2, (canvas.height - resizeHeight) / 2);
  bitmap.close();
}

export class ThumbnailList {
  #list;
  #handlers;
  #entries = new Map();
  #activeSession = null;

  /** `handlers` are onSelect(session) and onClose(session). */
  constructor(list, handlers) {
    this.#list = list;
    this.#handlers = handlers;
  }

  render(sessions, activeSession, doubtfulThreshold) {
    for (const [session, { item }] of this.#entries) {
      if (sessions.includes(session)) continue;
      item.remove();
      this.#entries.delete(session);
    }
    for (const [index, session] of sessions.entries()) {
      const entry = this.#entries.get(session) ?? this.#addEntry(session);
      const [{ item }, button] = [entry, entry.item.querySelector(".thumbnail")];
      const [state, { cutout }] = [getSessionState(session, doubtfulThreshold), session.images];
      const confidence = session.confidence >= 0 && `confidence ${session.confidence.toFixed(2)}`;
      if (this.#list.children[index] !== item) this.#list.insertBefore(item, this.#list.children[index]);
      item.dataset.state = state;
      item.querySelector(".badge").textContent = STATE_LABELS[state];
      button.ariaCurrent = session === activeSession;
      button.ariaLabel = [session.file.name, STATE_LABELS[state], confidence].filter(Boolean).join(", ");
      button.title = session.fatalError?.message ?? button.ariaLabel;
      if (cutout !== entry.drawnImage) drawThumbnail(button.querySelector("canvas"), (entry.drawnImage = cutout));
    }
    if (activeSession === this.#activeSession) return;
    this.#activeSession = activeSession;
    this.#entries.get(activeSession)?.item.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  #addEntry(session) {
    const item = document.getElementById("thumbnail-template").content.firstElementChild.cloneNode(true);
    const [selectButton, closeButton] = item.querySelectorAll("button");
    selectButton.querySelector("bdi").textContent = session.file.name;
    selectButton.onclick = () => this.#handlers.onSelect(session);
    closeButton.ariaLabel = `Close ${session.file.name}`;
    closeButton.onclick = () => this.#handlers.onClose(session);
    this.#entries.set(session, { item: this.#list.appendChild(item) });
    return this.#entries.get(session);
  }
}
