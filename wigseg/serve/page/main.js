// Application state, rendering and event handlers. User-provided strings are inserted as text, never as HTML.

import { ConnectionError, fetchHealth, waitForServer } from "./api.js";
import { ZipWriter, allocateResultName, downloadBlob } from "./download.js";
import { isAutomatic } from "./edit_history.js";
import { ImageSession, toDisplayOptions } from "./image_session.js";
import { OutputForm } from "./output_options.js";
import { RecordStore } from "./storage.js";
import { ThumbnailList, getSessionState } from "./thumbnails.js";
import { Viewer, setImageSource } from "./viewer.js";

const HINTS = {
  add: "Click an object or a part that is missing. Nothing else changes.",
  remove: "Click an object or a part to remove it. Nothing else changes.",
  keep: "Click the object to keep. If it touches another, click it again.",
  restore: "Paint over what is missing. The stroke snaps to a nearby edge. Hold Space to pan.",
  erase: "Paint over what should go. The stroke snaps to a nearby edge. Hold Space to pan.",
  box: "Drag a box around the object, to start again with only that. Hold Space to pan.",
  view: "Correct it with a click or a brush, or select another object with a box or its name.",
};
const OFFLINE_MESSAGE = "The server is not responding. Work continues when wigseg serve runs again.";
const STORAGE_MESSAGE = "This browser's storage is full or disabled, so a reload would lose work.";
const ZOOM_FACTOR = Math.SQRT2;

const $ = (id) => document.getElementById(id);
const formatSentence = (text) => text && `${text[0].toUpperCase()}${text.slice(1)}.`;

let health = null; // The last response of /api/health.
let isOffline = false;
let sessions = []; // In the order in which they were added.
let activeSession = null;
let lastSessionId = 0;
let mode = "compare";
let isSorted = false;
let renderedEdit = null;
let isRunningTasks = false;
let download = null; // { sessions, isArchive, isWriting }, from the click until the file is saved.
let downloadError = "";

const store = new RecordStore(renderPage);
const outputForm = new OutputForm($("output"), () => updateState());
const viewer = new Viewer($("viewport"), {
  onCorrection: (correction) => updateState(() => activeSession.addCorrection(correction)),
  onBox: (box) => updateState(() => activeSession.resetPrompt({ box })),
  onZoom: (zoom) => ($("zoom").textContent = `${Math.round(100 * zoom)}%`),
});
const thumbnails = new ThumbnailList($("thumbnails"), {
  onSelect: (session) => updateState(() => (activeSession = session)),
  onClose: (session) => updateState(() => closeSession(session)),
});

const getState = (session) => getSessionState(session, health?.doubtful_below);
const countSessions = (...states) => sessions.filter((session) => states.includes(getState(session))).length;
const isDownloadable = (session) => !["failed", "empty"].includes(getState(session));

/** Unlike `disabled`, this keeps the keyboard focus on the button. */
function setButtonEnabled(id, isEnabled) {
  $(id).ariaDisabled = !isEnabled;
}

function handleClick(id, action) {
  $(id).onclick = (event) => $(id).ariaDisabled === "true" || updateState(() => action(event));
}

function getDisplayedSessions() {
  const getRank = (session) => (session.fatalError ? -1 : (session.confidence ?? 2));
  return isSorted ? sessions.toSorted((first, second) => getRank(first) - getRank(second)) : sessions;
}

/** Return the status bar's { text, className, canRetry }, for the most urgent of its messages. */
function getStatus() {
  if (isOffline) return { text: `${OFFLINE_MESSAGE} ${downloadError}`.trim(), className: "error" };
  const { progressMessage, fatalError, requestError } = activeSession;
  if (download?.isArchive) {
    const number = Math.min(download.sessions.filter(isSettled).length + 1, download.sessions.length);
    return { text: `Preparing file ${number} of ${download.sessions.length}…`, className: "busy" };
  }
  if (downloadError) return { text: downloadError, className: "error" };
  const outputError = activeSession.getOutputError(outputForm.options);
  const error = requestError?.message ?? fatalError?.message ?? outputError;
  const canRetry = Boolean(requestError?.edit || outputError || (fatalError && !fatalError.isPermanent));
  if (error) return { text: error, className: "error", canRetry };
  const warning = activeSession.findResult(toDisplayOptions(outputForm.options))?.warning;
  if (warning && !progressMessage) return { text: formatSentence(warning) };
  const pendingCount = countSessions("waiting", "busy");
  const batchProgress = pendingCount && `Cutting out image ${sessions.length - pendingCount + 1} of ${sessions.length}…`;
  const progress = progressMessage || batchProgress;
  if (progress) return { text: progress, className: "busy" };
  return store.hasFailed ? { text: STORAGE_MESSAGE, className: "error" } : {};
}

function renderStatus() {
  const { text = "", className = "", canRetry } = getStatus();
  if ($("status").textContent !== text) $("status").textContent = text; // Screen readers announce every write.
  $("status-bar").className = className;
  $("retry").hidden = !canRetry;
}

/** A tool needs the full frame, so it shows the cut-out, and the file in an inset. Other modes show the file. */
function renderViewer() {
  const { id, edit, images } = activeSession;
  const { background, crop, shadow } = outputForm.options;
  const isTool = mode in HINTS;
  const currentOutput = activeSession.findResult(toDisplayOptions(outputForm.options));
  // Until the file is rendered, the cut-out on a CSS color is closer to it than the previous file is.
  const needsServer = (crop || shadow || background === "blur") && !activeSession.getOutputError(outputForm.options);
  const output = currentOutput ?? (needsServer ? images.output : undefined) ?? images.cutout;
  const placeholderColor = output === images.cutout && background !== "blur" ? background : "";
  const result = isTool ? images.cutout : output;
  viewer.render({
    id,
    edit,
    mode,
    result,
    original: images.original,
    preview: result === images.cutout && activeSession.findPreview(),
    renderedCount: images.cutout?.edit.corrections.length,
    backgroundColor: isTool ? "" : placeholderColor,
    brushSize: $("brush-size").valueAsNumber,
  });
  const inset = $("output-preview");
  inset.hidden = !(isTool && output && (crop || shadow || background));
  inset.style.setProperty("--background-color", placeholderColor ?? "");
  setImageSource(inset.firstChild, !inset.hidden && output.url);
  const { width, height } = (mode === "before" ? images.original : output) ?? images.original ?? {};
  $("image-size").textContent = width ? `${width} × ${height}` : "";
}

function renderTools() {
  const { edit, requestError, images } = activeSession;
  for (const button of document.querySelectorAll("[data-mode]")) button.ariaPressed = button.dataset.mode === mode;
  $("prompt-controls").disabled = !images.cutout;
  for (const control of document.querySelectorAll(".needs-select")) control.disabled = Boolean(health?.cannot_select);
  $("brush-size").parentElement.hidden = !viewer.isBrushActive;
  $("hint").textContent = HINTS[mode] ?? health?.cannot_select ?? HINTS.view;
  setButtonEnabled("undo", activeSession.canMoveInHistory(-1));
  setButtonEnabled("redo", activeSession.canMoveInHistory(1));
  setButtonEnabled("reset", !isAutomatic(edit));
  $("model").value = edit.model && edit.model !== health?.model ? edit.model : "";
  const phraseEdit = requestError?.edit ?? edit; // A phrase that failed stays in its field.
  if (renderedEdit !== phraseEdit) $("phrase").value = (renderedEdit = phraseEdit).phrase ?? "";
}

function renderBatchControls() {
  const counts = ["doubtful", "empty", "failed"].map((state) => [countSessions(state), state]);
  const summary = counts.filter(([count]) => count).map((words) => words.join(" "));
  $("batch-summary").textContent = summary.join(", ") || `${sessions.length} images`;
  $("batch-controls").hidden = sessions.length < 2;
  $("sort").ariaPressed = isSorted;
  const downloadCount = sessions.filter(isDownloadable).length;
  const canRender = activeSession.images.cutout && !activeSession.getOutputError(outputForm.options);
  setButtonEnabled("download", canRender && !download);
  setButtonEnabled("download-all", !download);
  $("download-all").hidden = downloadCount < 2;
  $("download-all").textContent = `Download all ${downloadCount}`;
}

function renderPage() {
  document.body.classList.toggle("empty", !activeSession);
  $("connection-error").textContent = isOffline ? OFFLINE_MESSAGE : "";
  thumbnails.render(getDisplayedSessions(), activeSession, health?.doubtful_below);
  if (!activeSession) return viewer.render({});
  $("file-name").textContent = activeSession.file.name;
  renderViewer();
  renderStatus();
  renderTools();
  renderBatchControls();
}

function applyHealth(response) {
  const { limits, model, models } = (health = response);
  $("limits").textContent = `, up to ${limits.megapixels} megapixels and ${limits.megabytes} MB`;
  const otherModels = models.filter((name) => name !== model).map((name) => new Option(name));
  $("model").replaceChildren(new Option(model ?? "The server's", ""), ...otherModels);
}

/** The active session has priority. */
function getNextTask() {
  for (const session of activeSession ? [activeSession, ...sessions] : []) {
    const isActive = session === activeSession;
    const task = session.getNextTask(outputForm.options, {
      isActive,
      isDownloading: download?.sessions.includes(session),
      needsEmbedding: isActive && ["add", "remove", "box"].includes(mode),
    });
    if (task) return () => session.runTask(task);
    // A finished session must not evict the active one from the server's LRU cache.
    if (!isActive && sessions.length > health.limits.held_photos) session.evictFromServer();
  }
  return null;
}

/** Tasks run sequentially, so rapid clicks coalesce and the page occupies one slot of the server's queue. */
async function runTasks() {
  if (isRunningTasks) return;
  isRunningTasks = true;
  for (let task; !health || (task = getNextTask()); ) {
    try {
      await (health ? task() : loadHealth());
    } catch (error) {
      if (!(error instanceof ConnectionError)) throw error;
      isOffline = true;
      updatePage();
      applyHealth(await waitForServer());
      isOffline = false;
    }
    updatePage();
  }
  isRunningTasks = false;
}

async function loadHealth() {
  const response = await fetchHealth();
  if (!response) throw new ConnectionError();
  applyHealth(response);
}

function updatePage() {
  saveDownloadIfReady();
  renderPage();
}

function updateState(action) {
  downloadError = "";
  action?.();
  updatePage();
  runTasks();
}

function addFiles(files) {
  const model = activeSession?.edit.model;
  const newSessions = [...files].map((file) => {
    lastSessionId = Math.max(lastSessionId + 1, Date.now() + Math.random()); // Ascending, and unique among tabs.
    return ImageSession.fromFile(lastSessionId, file, model, store, renderPage);
  });
  const maxMegabytes = health?.limits.megabytes;
  for (const session of newSessions.filter(({ file }) => file.size > maxMegabytes * 1e6)) {
    session.fatalError = { message: `${session.file.name} exceeds the limit of ${maxMegabytes} MB.`, isPermanent: true };
  }
  sessions.push(...newSessions);
  activeSession = newSessions[0] ?? activeSession;
}

async function restoreSessions() {
  const restoredSessions = [];
  for (const [id, records] of await store.loadRecords()) {
    if (records.file && records.state) restoredSessions.push(new ImageSession(id, records, store, renderPage));
    else store.deleteRecords(id); // Another tab closed it.
  }
  // Files can be dropped while the records load.
  sessions.unshift(...restoredSessions.filter(({ id }) => !sessions.some((session) => session.id === id)));
  activeSession ??= sessions[0];
}

function closeSession(session) {
  const displayedSessions = getDisplayedSessions();
  const index = displayedSessions.indexOf(session);
  sessions = sessions.filter((other) => other !== session);
  if (download) download.sessions = download.sessions.filter((other) => other !== session);
  session.close();
  if (activeSession === session) activeSession = displayedSessions[index + 1] ?? displayedSessions[index - 1];
}

/** Whether the session's file is rendered, or never will be. */
function isSettled(session) {
  return session.findResult(outputForm.options) || session.fatalError || session.getOutputError(outputForm.options);
}

/** Without the server, an archive gets the files that are finished. */
async function saveDownloadIfReady() {
  if (!download || download.isWriting) return;
  const [{ isArchive }, { options }] = [download, outputForm];
  const hasFinishedFile = download.sessions.some((session) => session.findResult(options));
  if (!download.sessions.every(isSettled) && !(isOffline && hasFinishedFile)) return;
  download.isWriting = true;
  const [zip, usedNames, skippedNames] = [new ZipWriter("cutouts.zip"), new Set(), []];
  const results = download.sessions.map((session) => [session, session.findResult(options)]);
  try {
    for (const [session, result] of results) {
      if (!result || (isArchive && session.isEmpty)) skippedNames.push(session.file.name);
      else if (isArchive) await zip.addFile(allocateResultName(session.file, options.type, usedNames), result.blob);
      else downloadBlob(result.blob, allocateResultName(session.file, options.type, usedNames));
    }
    zip.downloadArchive();
    if (isArchive && skippedNames.length) downloadError = `Not in the ZIP file: ${skippedNames.join(", ")}`;
  } catch (error) {
    downloadError = `The ZIP file cannot be written: ${error.message}`;
  }
  download = null;
  renderPage();
}

function startDownload({ detail: clickCount }, selectedSessions, isArchive) {
  if (clickCount < 2) download = { sessions: selectedSessions, isArchive };
}

for (const button of document.querySelectorAll(".open-files")) button.onclick = () => $("files").click();
$("files").onchange = ({ target }) => {
  updateState(() => addFiles(target.files));
  target.value = "";
};
addEventListener("paste", ({ clipboardData }) => updateState(() => addFiles(clipboardData.files)));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("drag-over");
});
addEventListener("dragleave", (event) => event.relatedTarget || document.body.classList.remove("drag-over"));
addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("drag-over");
  updateState(() => addFiles(event.dataTransfer.files));
});
addEventListener("pagehide", () => sessions.forEach((session) => session.evictFromServer()));
addEventListener("beforeunload", (event) => sessions.length && store.hasUnsavedWork && event.preventDefault());

for (const button of document.querySelectorAll("[data-mode]")) {
  button.onclick = ({ detail: clickCount }) => {
    if (clickCount > 1) return;
    updateState(() => (mode = viewer.isToolActive && mode === button.dataset.mode ? "after" : button.dataset.mode));
    if (viewer.isToolActive) $("viewport").focus(); // Space then pans, instead of pressing this button.
  };
}
$("phrase-form").onsubmit = (event) => {
  event.preventDefault();
  const phrase = $("phrase").value.trim();
  if (!phrase) return;
  if (!viewer.isToolActive) mode = "after";
  updateState(() => activeSession.resetPrompt({ phrase }));
};
$("model").onchange = ({ target }) => updateState(() => activeSession.changeEdit({ model: target.value || undefined }));
$("brush-size").oninput = renderPage;
handleClick("undo", () => activeSession.moveInHistory(-1));
handleClick("redo", () => activeSession.moveInHistory(1));
handleClick("reset", () => activeSession.resetPrompt({}));
handleClick("retry", () => activeSession.retryRequests());
handleClick("output-preview", () => (mode = "after"));
handleClick("sort", () => {
  isSorted = !isSorted;
  if (isSorted) [activeSession] = getDisplayedSessions();
});
handleClick("close-all", () => $("close-dialog").showModal());
handleClick("confirm-close-all", () => sessions.forEach(closeSession));
handleClick("download", (event) => startDownload(event, [activeSession], false));
handleClick("download-all", (event) => startDownload(event, sessions.slice(), true));
$("zoom-in").onclick = () => viewer.setZoom(viewer.zoom * ZOOM_FACTOR);
$("zoom-out").onclick = () => viewer.setZoom(viewer.zoom / ZOOM_FACTOR);
$("zoom-fit").onclick = () => viewer.fitToViewport();
$("zoom-native").onclick = () => viewer.setZoom(1);

addEventListener("keydown", (event) => {
  const { target, key, shiftKey } = event;
  const hasModifier = event.ctrlKey || event.metaKey;
  // In the phrase's field, Ctrl+Z undoes typing until the phrase is submitted.
  const isSubmittedPhrase = target.id === "phrase" && target.value.trim() === (renderedEdit?.phrase ?? "");
  const isTyping = target.matches("#phrase, [type=number], select, dialog *") && !(hasModifier && isSubmittedPhrase);
  if (!activeSession || event.altKey || isTyping) return;
  if (key === "Escape" && viewer.isToolActive) updateState(() => (mode = "after"));
  if (key === "[" || key === "]") updateState(() => $("brush-size").stepUp(key === "[" ? -2 : 2));
  const buttonIds = hasModifier
    ? { z: shiftKey ? "redo" : "undo", y: "redo" }
    : { "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", 0: "zoom-fit", 1: "zoom-native" };
  if (!buttonIds[key.toLowerCase()]) return;
  event.preventDefault();
  $(buttonIds[key.toLowerCase()]).click();
});

await restoreSessions();
document.body.classList.remove("loading");
updateState();
