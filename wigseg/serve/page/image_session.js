// Client-side state of one input image: its edits, and the images that the server rendered for them.

import { ConnectionError, RequestError, deleteSession, postFields } from "./api.js";
import { EditHistory, getEditKey, isAutomatic } from "./edit_history.js";
import { loadImage, loadOrientedJpeg } from "./images.js";

const MAX_DISCONNECT_COUNT = 3; // An image that crashes the server must not block the others forever.
const INVALID_FILE_STATUSES = [400, 413];
const RESULT_TYPES = ["cutout", "output", "file"];

let isDetectorLoaded = false;

const getResultKey = (edit, options) => getEditKey(edit) + JSON.stringify(options);

function buildFields({ model, box, phrase, corrections }, options) {
  const fields = { model, box, phrase, corrections: corrections.length && JSON.stringify(corrections), ...options };
  return Object.entries(fields).filter(([, value]) => value);
}

/** Browsers cannot show TIFF. PNG has the same pixels. */
export function toDisplayOptions(options) {
  const { type, ...otherOptions } = options;
  return type === "tiff" ? otherOptions : options;
}

/** In all methods, `options` are the API's output fields, without those that have their default value. */
export class ImageSession {
  #store;
  #onChange;
  #history;
  #header; // The server's { width, height, orientation }.
  #sessionPath = null; // URL path of the server's cache entry.
  #disconnectCount = 0;
  #isEmbedded = false;
  #isClosed = false;
  #outputErrors = new Map(); // Messages by result key.
  /**
   * By type: `original`; `preview`, a coarse mask; `cutout`, without options; `output`, with the display
   * options; and `file`, with options that cannot be displayed. All but the first have an `edit` and a `key`.
   */
  images = {};
  /** Of the automatic mask. It does not follow corrections, so that the sorted list stays in order. */
  confidence;
  progressMessage = "";
  /** { message, isPermanent }. There is no cut-out, and no task is scheduled while this is set. */
  fatalError = null;
  /** { message, edit }. A request failed, but the cut-out is valid. `edit` is the one that was reverted. */
  requestError = null;

  /** `records` are those that this class saves in `store`. A new image has only `file` and `state`. */
  constructor(id, records, store, onChange) {
    [this.id, this.file, this.#store, this.#onChange] = [id, records.file, store, onChange];
    this.#history = new EditHistory(records.state.history);
    ({ header: this.#header, confidence: this.confidence } = records.state);
    for (const type of RESULT_TYPES.filter((type) => records[`${type}Image`])) {
      const image = records[`${type}Image`];
      this.images[type] = { ...image, url: URL.createObjectURL(image.blob) };
    }
  }

  static fromFile(id, file, model, store, onChange) {
    const state = { history: { edits: [{ model, corrections: [] }], index: 0 } };
    const session = new ImageSession(id, { file, state }, store, onChange);
    session.#saveRecord("file", file);
    session.#saveState();
    return session;
  }

  get edit() {
    return this.#history.current;
  }

  get isEmpty() {
    return Boolean(this.images.cutout?.warning);
  }

  /** Return the result of the current edit with `options`, if it has been rendered. */
  findResult(options = {}) {
    const key = getResultKey(this.edit, options);
    return RESULT_TYPES.map((type) => this.images[type]).find((image) => image?.key === key);
  }

  /** Return the coarse mask of the current edit, until its cut-out is rendered. */
  findPreview() {
    const { preview } = this.images;
    return !this.findResult() && preview?.key === getResultKey(this.edit, {}) ? preview : undefined;
  }

  getOutputError(options) {
    const keys = [options, toDisplayOptions(options)].map((each) => getResultKey(this.edit, each));
    return keys.map((key) => this.#outputErrors.get(key)).find(Boolean);
  }

  /** Add an undo step, with `changes` applied to the current edit. */
  changeEdit(changes) {
    this.#history.pushEdit({ ...this.edit, ...changes });
    this.#handleEditChange();
  }

  /** Discard the corrections, and select by `{ box }`, by `{ phrase }`, or automatically by `{}`. */
  resetPrompt({ box, phrase }) {
    this.changeEdit({ box, phrase, corrections: [] });
  }

  addCorrection(correction) {
    this.changeEdit({ corrections: [...this.edit.corrections, correction] });
  }

  /** `offset` is -1 for undo and 1 for redo. */
  canMoveInHistory(offset) {
    return this.#history.canMove(offset);
  }

  moveInHistory(offset) {
    this.#history.moveBy(offset);
    this.#handleEditChange();
  }

  retryRequests() {
    if (this.requestError?.edit) this.#history.pushEdit(this.requestError.edit);
    this.#outputErrors.clear();
    this.#handleEditChange();
  }

  /** Return the next pending task, or null. An inactive session gets one output, while the server has its mask. */
  getNextTask(options, { isActive = false, isDownloading = false, needsEmbedding = false }) {
    if (this.fatalError) return null;
    if (isActive && this.images.original === undefined) return () => this.#fetchOriginal();
    if (!this.findResult()) {
      const lastCorrection = this.edit.corrections.at(-1);
      if (isAutomatic(this.edit)) return () => this.#fetchImage("cutout", {}, "Cutting out…");
      if (isActive && !lastCorrection?.radius && !this.findPreview()) {
        const hint = this.edit.phrase && !isDetectorLoaded ? " The first use downloads a model." : "";
        return () => this.#fetchImage("preview", {}, `Finding the object…${hint}`);
      }
      return () => this.#fetchImage("cutout", {}, "Refining the edges…");
    }
    const isFirstOutput = this.#sessionPath && !this.images.output;
    if (!this.getOutputError(options)) {
      const displayOptions = toDisplayOptions(options);
      if (isDownloading && !this.findResult(options)) {
        const type = displayOptions === options ? "output" : "file";
        return () => this.#fetchImage(type, options, "Rendering the file…");
      }
      if ((isActive || isFirstOutput) && !this.findResult(displayOptions)) {
        return () => this.#fetchImage("output", displayOptions, "Rendering the file…");
      }
    }
    return needsEmbedding && !this.#isEmbedded ? () => this.#requestEmbedding() : null;
  }

  /** Throws only `ConnectionError`, after which the task is pending again. */
  async runTask(task) {
    try {
      await task();
      this.#disconnectCount = 0;
    } finally {
      this.#reportProgress("");
    }
  }

  /** Delete the server's cache entry. The next request uploads the file again. */
  evictFromServer() {
    if (this.#sessionPath) deleteSession(this.#sessionPath);
    this.#sessionPath = null;
  }

  close() {
    this.#isClosed = true;
    this.evictFromServer();
    this.#store.deleteRecords(this.id);
    for (const image of Object.values(this.images)) URL.revokeObjectURL(image?.url);
  }

  #saveRecord(name, value) {
    if (!this.#isClosed) this.#store.saveRecord(this.id, name, value);
  }

  #saveState() {
    this.#saveRecord("state", { history: this.#history, header: this.#header, confidence: this.confidence });
  }

  #handleEditChange() {
    this.requestError = null;
    if (!this.fatalError?.isPermanent) this.fatalError = null;
    this.#saveState();
  }

  #reportProgress(message) {
    this.progressMessage = message;
    this.#onChange();
  }

  #storeImage(type, image) {
    URL.revokeObjectURL(this.images[type]?.url);
    this.images[type] = image;
    if (RESULT_TYPES.includes(type)) this.#saveRecord(`${type}Image`, image);
    if (this.#isClosed) this.close();
  }

  /** Return the message of a task's `error`, or throw it if the task should run again after a reconnect. */
  #describeError(error) {
    if (!(error instanceof ConnectionError)) return error.message;
    if (++this.#disconnectCount < MAX_DISCONNECT_COUNT) throw error;
    return `The connection was lost ${MAX_DISCONNECT_COUNT} times during this image. See the server's log.`;
  }

  async #fetchOriginal() {
    this.#reportProgress("Opening…");
    try {
      if (!this.#header) await this.#uploadFile("Opening…");
      const jpeg = await loadOrientedJpeg(this.file, this.#header.orientation);
      const image = jpeg ?? (await loadImage((await this.#sendRequest("original", [], "Opening…")).blob));
      this.#storeImage("original", image);
    } catch (error) {
      const message = this.#describeError(error);
      if (this.images.cutout) [this.images.original, this.requestError] = [null, { message }];
      else this.fatalError = { message, isPermanent: error.isPermanent };
    }
  }

  async #fetchImage(type, options, progressMessage) {
    const { edit } = this;
    const key = getResultKey(edit, options);
    try {
      const route = type === "preview" ? "preview" : "result";
      const { blob, getHeader } = await this.#sendRequest(route, buildFields(edit, options), progressMessage);
      const warning = decodeURIComponent(getHeader("Wigseg-Note") ?? "");
      const sourceBox = getHeader("Wigseg-Source-Box")?.split(",").map(Number);
      this.#storeImage(type, { ...(type === "file" ? { blob } : await loadImage(blob)), edit, key, warning, sourceBox });
      isDetectorLoaded ||= Boolean(edit.phrase);
      if (type === "cutout" && isAutomatic(edit)) {
        this.confidence = Number(getHeader("Wigseg-Confidence"));
        this.#saveState();
      }
    } catch (error) {
      const message = this.#describeError(error);
      if (type === "output" || type === "file") this.#outputErrors.set(key, message);
      else if (edit === this.edit) this.#handleEditError(message, error.isPermanent);
    }
  }

  /** Revert to the edit that is shown, so that the preview and the download agree. */
  #handleEditError(message, isPermanent) {
    if (!this.images.cutout) return void (this.fatalError = { message, isPermanent });
    this.requestError = { message, edit: this.edit };
    this.#history.revertTo(this.images.cutout.edit);
    this.#saveState();
  }

  /** A preview without a prompt makes the server compute the image embedding before the first click. */
  async #requestEmbedding() {
    try {
      const fields = buildFields({ model: this.edit.model, corrections: [] });
      await this.#sendRequest("preview", fields, "Preparing for clicks…");
    } catch (error) {
      this.requestError = { message: this.#describeError(error) };
    }
    this.#isEmbedded = true;
  }

  #createProgressHandlers(progressMessage, isUpload) {
    const onProgress = (fraction) =>
      this.#reportProgress(isUpload && fraction < 1 ? `Uploading… ${Math.floor(100 * fraction)}%` : progressMessage);
    return { onProgress, onBusy: () => this.#reportProgress("The server is busy. Retrying…") };
  }

  async #uploadFile(progressMessage) {
    try {
      await this.file.slice(0, 1).arrayBuffer().catch(() => {
        throw new RequestError(`${this.file.name} cannot be read. It is a directory, or it was moved or modified.`, 400);
      });
      const handlers = this.#createProgressHandlers(progressMessage, true);
      const { blob } = await postFields("api/photos", [["file", this.file]], handlers);
      const { id, ...header } = JSON.parse(await blob.text());
      [this.#sessionPath, this.#header, this.#isEmbedded] = [`api/photos/${id}`, header, false];
      this.#saveState();
    } catch (error) {
      throw Object.assign(error, { isPermanent: INVALID_FILE_STATUSES.includes(error.status) });
    }
  }

  async #sendRequest(route, fields, progressMessage) {
    const postToSession = () =>
      postFields(`${this.#sessionPath}/${route}`, fields, this.#createProgressHandlers(progressMessage, false));
    try {
      if (this.#sessionPath) return await postToSession();
    } catch (error) {
      if (error.status !== 404) throw error; // The cache entry expired, was evicted, or predates a restart.
    }
    await this.#uploadFile(progressMessage);
    return postToSession();
  }
}
