// The work's persistent copy, in the browser's IndexedDB. The server stores nothing.
// A record's key is [id, name], so that saving a small record does not write the image files again.

const STORE_NAME = "records";

const waitForRequest = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function openDatabase() {
  const request = indexedDB.open("wigseg", 1);
  request.onupgradeneeded = () => request.result.createObjectStore(STORE_NAME);
  return waitForRequest(request);
}

export class RecordStore {
  #database = openDatabase();
  #pendingWriteCount = 0;
  #failedRecordNames = new Map(); // By id.
  #onChange;

  /** `onChange` is called when `hasFailed` may have changed. */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  /** Whether a write failed, as it does if the storage is full or disabled. */
  get hasFailed() {
    return this.#failedRecordNames.values().some((names) => names.size);
  }

  get hasUnsavedWork() {
    return this.hasFailed || this.#pendingWriteCount > 0;
  }

  /** Return a Map from each id, in ascending order, to an object with its records by name. */
  async loadRecords() {
    const recordsById = new Map();
    try {
      const store = (await this.#database).transaction(STORE_NAME).objectStore(STORE_NAME);
      const [keys, values] = await Promise.all([store.getAllKeys(), store.getAll()].map(waitForRequest));
      for (const [index, [id, name]] of keys.entries()) {
        recordsById.set(id, { ...recordsById.get(id), [name]: values[index] });
      }
    } catch {
      // The page works without storage. The first write fails too, and reports it.
    }
    return recordsById;
  }

  async saveRecord(id, name, value) {
    const failedNames = this.#failedRecordNames.get(id) ?? new Set();
    this.#failedRecordNames.set(id, failedNames);
    const isSaved = await this.#runTransaction((store) => store.put(value, [id, name]));
    if (isSaved && !failedNames.delete(name)) return;
    if (!isSaved) failedNames.add(name);
    this.#onChange();
  }

  deleteRecords(id) {
    this.#failedRecordNames.delete(id);
    this.#runTransaction((store) => store.delete(IDBKeyRange.bound([id], [id, []]))); // An array sorts last.
  }

  /** Return whether the transaction was committed. */
  async #runTransaction(write) {
    this.#pendingWriteCount++;
    try {
      const transaction = (await this.#database).transaction(STORE_NAME, "readwrite");
      write(transaction.objectStore(STORE_NAME));
      await new Promise((resolve, reject) => Object.assign(transaction, { oncomplete: resolve, onabort: reject }));
      return true;
    } catch {
      return false;
    } finally {
      this.#pendingWriteCount--;
    }
  }
}
