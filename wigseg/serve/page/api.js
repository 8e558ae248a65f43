// HTTP client: token authentication, upload progress, retries on status 503, and a heartbeat.

const HEARTBEAT_INTERVAL_MS = 2000;
const HEALTH_TIMEOUT_MS = 8000;
const RECONNECT_INTERVAL_MS = 1000;

/** The server rejected the request. */
export class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** The server is stopped, frozen or unreachable, so the same request can succeed later. */
export class ConnectionError extends Error {}

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function storeTokenFromUrl() {
  const token = /^#token=(.+)/.exec(location.hash)?.[1];
  if (!token) return;
  sessionStorage.setItem("token", token);
  history.replaceState(null, "", location.pathname);
}
storeTokenFromUrl();
addEventListener("hashchange", storeTokenFromUrl);

function getAuthorizationHeaders() {
  const token = sessionStorage.getItem("token");
  return token ? { Authorization: `Bearer ${token}` } : {};
}

async function promptForToken() {
  const dialog = document.getElementById("token-dialog");
  const form = dialog.querySelector("form");
  form.reset();
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (!form.checkValidity()) throw new RequestError("This server requires a token.", 401);
  sessionStorage.setItem("token", form.elements.token.value.trim());
}

/** Return the response of /api/health, or null if there is none. */
export async function fetchHealth() {
  try {
    const response = await fetch("api/health", { cache: "no-store", signal: AbortSignal.timeout(HEALTH_TIMEOUT_MS) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

/** Poll /api/health until it responds, and return its response. */
export async function waitForServer() {
  for (;;) {
    await sleep(RECONNECT_INTERVAL_MS);
    const health = await fetchHealth();
    if (health) return health;
  }
}

/** Inference can take minutes, so a request has no timeout. A failed health check aborts it instead. */
async function monitorRequest(request) {
  let hasTransferredData;
  for (const target of [request, request.upload]) target.addEventListener("progress", () => (hasTransferredData = true));
  for (;;) {
    await sleep(HEARTBEAT_INTERVAL_MS);
    if (request.readyState === XMLHttpRequest.DONE) return;
    hasTransferredData = false; // On a slow link, the transfer itself can delay the health check.
    if (!(await fetchHealth()) && !hasTransferredData) return request.abort();
  }
}

// Uses XMLHttpRequest because `fetch` does not report upload progress.
function sendForm(path, form, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", path);
    request.responseType = "blob";
    for (const header of Object.entries(getAuthorizationHeaders())) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress?.(event.loaded / event.total);
    request.onload = () => resolve(request);
    request.onerror = request.onabort = () => reject(new ConnectionError("The connection to the server was lost."));
    monitorRequest(request);
    request.send(form);
  });
}

async function readErrorDetail({ response, status }) {
  try {
    return JSON.parse(await response.text()).detail;
  } catch {
    return `The request failed with status ${status}. See the server's log.`;
  }
}

/** POST `fields`, an array of [name, value]. Returns the response's `blob`, and `getHeader(name)`. */
export async function postFields(path, fields = [], { onProgress, onBusy } = {}) {
  const form = new FormData();
  for (const field of fields) form.append(...field);
  for (;;) {
    onProgress?.(0);
    const request = await sendForm(path, fields.length ? form : null, onProgress);
    if (request.status === 200) {
      return { blob: request.response, getHeader: (name) => request.getResponseHeader(name) };
    } else if (request.status === 401) {
      await promptForToken();
    } else if (request.status === 503) {
      onBusy?.();
      await sleep(1000 * (request.getResponseHeader("Retry-After") ?? 2));
    } else {
      const error = new RequestError(await readErrorDetail(request), request.status);
      // A server that is shutting down responds with 500, and a proxy without its server with 502 or 504.
      throw error.status >= 500 && !(await fetchHealth()) ? new ConnectionError(error.message) : error;
    }
  }
}

/** Errors are ignored, since the server's cache entry also expires. */
export function deleteSession(path) {
  fetch(path, { method: "DELETE", headers: getAuthorizationHeaders(), keepalive: true }).catch(() => {});
}
