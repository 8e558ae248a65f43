// The image viewer: zoom, pan, the before/after divider, and clicks, boxes and strokes by pointer or keyboard.

const MAX_ZOOM = 8;
const CLICK_TOLERANCE = 6; // CSS pixels that a pointer may move during a click.
const DOUBLE_CLICK_INTERVAL_MS = 500;
const OVERSCROLL = 62; // CSS pixels by which the image's edge can be panned into the viewport.
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const CLICK_ICONS = { add: "plus", remove: "minus", keep: "check" };
const BRUSH_TOOLS = ["erase", "restore"];
const TOOLS = [...Object.keys(CLICK_ICONS), "box", ...BRUSH_TOOLS];
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const computeDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

export function setImageSource(image, url) {
  if (!url) image.removeAttribute("src");
  else if (image.src !== url) image.src = url;
}

/** Coordinates are [x, y]: a `position` is in CSS pixels of the viewport, and a `point` in image pixels. */
export class Viewer {
  #viewport;
  #handlers;
  #state = {};
  #imageSize = [1, 1];
  #scale = 1; // CSS pixels per image pixel.
  #origin = [0, 0]; // Position of the image's top left corner.
  #isFitted = true;
  #dividerFraction = 0.5;
  #crosshairFractions = [0.5, 0.5]; // Of the viewport's width and height.
  #draftCorners = null; // Two opposite corners of the box that is being drawn.
  #draftStroke = null; // The correction that is being painted.
  #pointerPositions = new Map();
  #gesture = null;
  #lastClick = null;
  #isSpacePressed = false;

  /** `handlers` are onCorrection({ tool, points, radius }), onBox(box) and onZoom(zoom). */
  constructor(viewport, handlers) {
    this.#viewport = viewport;
    this.#handlers = handlers;
    new ResizeObserver(() => this.#updateLayout()).observe(viewport);
    viewport.addEventListener("pointerdown", (event) => this.#handlePointerDown(event));
    viewport.addEventListener("pointermove", (event) => this.#handlePointerMove(event));
    viewport.addEventListener("pointerup", (event) => this.#handlePointerEnd(event));
    viewport.addEventListener("pointercancel", (event) => this.#handlePointerEnd(event));
    viewport.addEventListener("keydown", (event) => this.#handleKeyDown(event));
    viewport.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    viewport.addEventListener("contextmenu", (event) => this.isToolActive && event.preventDefault());
    for (const type of ["keyup", "blur"]) viewport.addEventListener(type, () => (this.#isSpacePressed = false));
  }

  /**
   * @param state.mode A display mode (before, compare or after), or one of `TOOLS`.
   * @param state.result The image to show. With a crop or a canvas, its `sourceBox` is the original's position.
   * @param state.preview A coarse mask that replaces `result`.
   * @param state.renderedCount How many of `state.edit.corrections` the `result` includes.
   * @param state.brushSize The diameter in CSS pixels.
   */
  render(state) {
    const { id, original, result, preview, mode, backgroundColor, brushSize } = state;
    const view = !result ? "before" : original || TOOLS.includes(mode) ? mode : "after";
    const image = view === "before" ? original : result;
    const imageSize = image ? [image.width, image.height] : [1, 1];
    if (id !== this.#state.id || String(imageSize) !== String(this.#imageSize)) this.#isFitted = true;
    if (id !== this.#state.id || mode !== this.#state.mode) this.#draftCorners = this.#draftStroke = null;
    [this.#state, this.#imageSize] = [state, imageSize];
    for (const selector of [".dimmed-original", ".preview", ".before img"]) {
      setImageSource(this.#findElement(selector), original?.url);
    }
    setImageSource(this.#findElement(".cutout"), result?.url);
    this.#positionElement(this.#findElement(".before img"), image?.sourceBox ?? [0, 0, ...imageSize]);
    const { classList, dataset, style } = this.#viewport;
    dataset.view = view;
    classList.toggle("blank", !image);
    classList.toggle("prompting", this.isToolActive);
    classList.toggle("painting", this.isBrushActive);
    classList.toggle("previewing", Boolean(preview && original));
    style.setProperty("--preview-mask", preview ? `url(${preview.url})` : "");
    style.setProperty("--background-color", backgroundColor ?? "");
    style.setProperty("--brush-size", `${brushSize}px`);
    this.#drawMarkers();
    this.#updateLayout();
  }

  get isToolActive() {
    return TOOLS.includes(this.#state.mode) && Boolean(this.#state.result);
  }

  get isBrushActive() {
    return this.isToolActive && BRUSH_TOOLS.includes(this.#state.mode);
  }

  /** Device pixels per image pixel. */
  get zoom() {
    return this.#scale * devicePixelRatio;
  }

  fitToViewport() {
    this.#isFitted = true;
    this.#updateLayout();
  }

  /** The image point at the position `anchor` does not move. */
  setZoom(zoom, anchor = this.#viewportSize.map((length) => length / 2)) {
    const point = this.#toImagePoint(anchor);
    const minScale = Math.min(this.#fitScale, 1 / devicePixelRatio);
    this.#scale = clamp(zoom / devicePixelRatio, minScale, MAX_ZOOM / devicePixelRatio);
    this.#origin = anchor.map((value, axis) => value - point[axis] * this.#scale);
    this.#isFitted = false;
    this.#updateLayout();
  }

  get #viewportSize() {
    return [this.#viewport.clientWidth, this.#viewport.clientHeight];
  }

  /** The viewport's CSS padding keeps the fitted image clear of the toolbars. */
  get #fitScale() {
    const { paddingLeft, paddingTop } = getComputedStyle(this.#viewport);
    const scales = [paddingLeft, paddingTop].map(
      (padding, axis) => (this.#viewportSize[axis] - 2 * parseFloat(padding)) / this.#imageSize[axis],
    );
    return clamp(Math.min(...scales), 0.001, 1);
  }

  get #crosshairPosition() {
    return this.#viewportSize.map((length, axis) => this.#crosshairFractions[axis] * length);
  }

  #findElement(selector) {
    return this.#viewport.querySelector(selector);
  }

  #getEventPosition({ clientX, clientY }) {
    const { left, top } = this.#viewport.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  #toImagePoint(position) {
    return position.map((value, axis) => (value - this.#origin[axis]) / this.#scale);
  }

  #updateLayout() {
    if (this.#isFitted) this.#scale = this.#fitScale;
    const viewportSize = this.#viewportSize;
    const [width, height] = this.#imageSize.map((length) => length * this.#scale);
    this.#origin = [width, height].map((length, axis) => {
      const freeSpace = viewportSize[axis] - length;
      const offset = freeSpace >= 0 ? freeSpace / 2 : clamp(this.#origin[axis], freeSpace - OVERSCROLL, OVERSCROLL);
      return Math.round(offset * devicePixelRatio) / devicePixelRatio; // A subpixel offset blurs the image at 100%.
    });
    const [x, y] = this.#origin;
    const [left, right] = [Math.max(x, 0), Math.min(x + width, viewportSize[0])];
    const divider = clamp(this.#dividerFraction * viewportSize[0], left, right);
    for (const [name, value] of Object.entries({ x, y, width, height, divider })) {
      this.#viewport.style.setProperty(`--${name}`, `${value}px`);
    }
    this.#findElement(".divider").ariaValueNow = Math.round((100 * (divider - left)) / (right - left || 1));
    const { style } = this.#findElement(".crosshair");
    [style.left, style.top] = this.#crosshairFractions.map((fraction) => `${100 * fraction}%`);
    this.#viewport.classList.toggle("magnified", this.zoom >= 2);
    this.#handlers.onZoom(this.zoom);
  }

  #panImage(delta) {
    this.#origin = this.#origin.map((value, axis) => value + delta[axis]);
    this.#updateLayout();
  }

  #moveDivider(x) {
    const [left] = this.#origin;
    const right = left + this.#imageSize[0] * this.#scale;
    this.#dividerFraction = clamp(clamp(x, left, right) / this.#viewportSize[0], 0, 1);
    this.#updateLayout();
  }

  /** The box that is being drawn, as [left, top, right, bottom], clipped to the image. */
  get #draftBox() {
    return [Math.min, Math.max].flatMap((selectExtreme) =>
      this.#imageSize.map((length, axis) =>
        clamp(Math.round(selectExtreme(...this.#draftCorners.map((point) => point[axis]))), 0, length),
      ),
    );
  }

  /** The box is [left, top, right, bottom] in image pixels. With only a point, CSS sets the size. */
  #positionElement({ style }, [left, top, right, bottom]) {
    const toPercentages = (point) => point.map((value, axis) => `${(100 * value) / this.#imageSize[axis]}%`);
    [style.left, style.top] = toPercentages([left, top]);
    if (right !== undefined) [style.width, style.height] = toPercentages([right - left, bottom - top]);
  }

  #drawMarkers() {
    const { corrections = [], box } = this.#state.edit ?? {};
    const markers = this.#findElement(".markers");
    markers.replaceChildren();
    if (this.#draftCorners || box) {
      markers.append(Object.assign(document.createElement("div"), { className: "box" }));
      this.#positionElement(markers.lastChild, this.#draftCorners ? this.#draftBox : box);
    }
    for (const { tool, points } of corrections.filter(({ tool }) => tool in CLICK_ICONS)) {
      markers.insertAdjacentHTML("beforeend", `<svg class="${tool}"><use href="#icon-${CLICK_ICONS[tool]}"/></svg>`);
      this.#positionElement(markers.lastChild, points[0]);
    }
    this.#drawStrokes();
  }

  /** A stroke is drawn until the result includes it. */
  #drawStrokes() {
    const pendingCorrections = this.#state.edit?.corrections.slice(this.#state.renderedCount) ?? [];
    const strokes = [...pendingCorrections, this.#draftStroke].filter((correction) => correction?.radius);
    const overlay = this.#findElement(".strokes");
    overlay.setAttribute("viewBox", `0 0 ${this.#imageSize.join(" ")}`);
    overlay.replaceChildren();
    for (const { tool, points, radius } of strokes) {
      const line = overlay.appendChild(document.createElementNS(SVG_NAMESPACE, "polyline"));
      const attributes = { class: tool, points: [points[0], ...points].join(" "), "stroke-width": 2 * radius };
      for (const attribute of Object.entries(attributes)) line.setAttribute(...attribute);
    }
  }

  #updateDraftStroke(position, isLastPoint = false) {
    const radius = Math.max(Math.round(this.#state.brushSize / 2 / this.#scale), 1);
    const { points } = (this.#draftStroke ??= { tool: this.#state.mode, points: [], radius });
    const point = this.#toImagePoint(position).map(Math.floor);
    const minDistance = isLastPoint ? 0 : radius / 3; // Closer points would only enlarge the request.
    if (!points.length || computeDistance(point, points.at(-1)) > minDistance) points.push(point);
    this.#drawStrokes();
  }

  #finishDraftStroke(shouldCommit) {
    const stroke = this.#draftStroke;
    this.#draftStroke = null;
    this.#drawStrokes();
    if (shouldCommit && stroke) this.#handlers.onCorrection(stroke);
  }

  #updateDraftBox(position) {
    this.#draftCorners = [this.#draftCorners?.[0] ?? this.#toImagePoint(position), this.#toImagePoint(position)];
    this.#drawMarkers();
  }

  #finishDraftBox(shouldCommit) {
    const box = this.#draftCorners && this.#draftBox;
    this.#draftCorners = null;
    this.#drawMarkers();
    if (shouldCommit && box && Math.min(box[2] - box[0], box[3] - box[1]) >= 2) this.#handlers.onBox(box);
  }

  #emitClick(position) {
    const point = this.#toImagePoint(position).map(Math.floor);
    if (!point.every((value, axis) => value >= 0 && value < this.#imageSize[axis])) return;
    this.#handlers.onCorrection({ tool: this.#state.mode, points: [point] });
  }

  /** Record a click, and return whether it is the second of a double click. Pointer events have no count. */
  #registerClick(position, time) {
    const [previous, { id, mode }] = [this.#lastClick, this.#state];
    this.#lastClick = { position, time, id, mode };
    return (
      previous?.mode === mode &&
      previous.id === id &&
      time - previous.time < DOUBLE_CLICK_INTERVAL_MS &&
      computeDistance(position, previous.position) <= CLICK_TOLERANCE
    );
  }

  #getGestureType(event) {
    if (this.#pointerPositions.size > 1) return "pinch";
    if (event.button !== 0 || this.#isSpacePressed) return "pan";
    if (event.target.closest(".divider")) return "divider";
    if (!this.isToolActive) return "pan";
    if (this.isBrushActive) return "stroke";
    return this.#state.mode === "box" ? "box" : "click";
  }

  #handlePointerDown(event) {
    const start = this.#getEventPosition(event);
    this.#viewport.setPointerCapture(event.pointerId);
    this.#pointerPositions.set(event.pointerId, start);
    this.#finishDraftBox(false);
    this.#finishDraftStroke(false);
    const type = this.#getGestureType(event);
    this.#gesture = { type, start, hasMoved: false };
    if (type === "box") this.#updateDraftBox(start);
    if (type === "stroke") this.#updateDraftStroke(start);
  }

  #handlePointerMove(event) {
    const [position, gesture] = [this.#getEventPosition(event), this.#gesture];
    const { style } = this.#findElement(".brush-cursor");
    [style.left, style.top] = position.map((value) => `${value}px`);
    const previous = this.#pointerPositions.get(event.pointerId);
    if (!previous) return;
    const delta = position.map((value, axis) => value - previous[axis]);
    const otherPosition = [...this.#pointerPositions.values()].find((candidate) => candidate !== previous);
    this.#pointerPositions.set(event.pointerId, position);
    gesture.hasMoved ||= computeDistance(position, gesture.start) > CLICK_TOLERANCE;
    if (otherPosition) {
      const midpoint = position.map((value, axis) => (value + otherPosition[axis]) / 2);
      const pinchRatio = computeDistance(position, otherPosition) / (computeDistance(previous, otherPosition) || 1);
      this.#panImage(delta.map((value) => value / 2));
      this.setZoom(this.zoom * pinchRatio, midpoint);
    } else if (gesture.type === "divider") this.#moveDivider(position[0]);
    else if (gesture.type === "box") this.#updateDraftBox(position);
    else if (gesture.type === "stroke") this.#draftStroke && this.#updateDraftStroke(position);
    else if (gesture.hasMoved) this.#panImage(delta);
  }

  #handlePointerEnd(event) {
    if (!this.#pointerPositions.delete(event.pointerId)) return;
    const [{ type, start, hasMoved }, isCompleted] = [this.#gesture, event.type === "pointerup"];
    const isDoubleClick = !hasMoved && this.#registerClick(start, event.timeStamp);
    if (type === "box") this.#finishDraftBox(isCompleted && hasMoved);
    else if (type === "click" && isCompleted && !hasMoved && !isDoubleClick) this.#emitClick(start);
    else if (type === "stroke" && this.#draftStroke) {
      if (isCompleted) this.#updateDraftStroke(this.#getEventPosition(event), true);
      this.#finishDraftStroke(isCompleted && !isDoubleClick);
    }
  }

  #handleWheel(event) {
    event.preventDefault();
    const speed = event.ctrlKey ? 0.01 : 0.003; // Browsers report a touchpad pinch as small deltas with Ctrl.
    this.setZoom(this.zoom * 2 ** clamp(-event.deltaY * speed, -0.5, 0.5), this.#getEventPosition(event));
  }

  #handleKeyDown(event) {
    const viewportSize = this.#viewportSize;
    const delta = ARROW_DIRECTIONS[event.key]?.map((value) => value * (event.shiftKey ? 2 : 20));
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (delta && event.target.matches(".divider")) {
      this.#moveDivider(this.#dividerFraction * viewportSize[0] + delta[0] - delta[1]);
    } else if (delta && this.isToolActive) {
      const target = this.#crosshairPosition.map((value, axis) => value + delta[axis]);
      this.#crosshairFractions = target.map((value, axis) => clamp(value / viewportSize[axis], 0, 1));
      // At the viewport's edge, the image pans instead.
      this.#panImage(this.#crosshairPosition.map((value, axis) => value - target[axis]));
      if (this.#draftCorners) this.#updateDraftBox(this.#crosshairPosition);
      if (this.#draftStroke) this.#updateDraftStroke(this.#crosshairPosition);
    } else if (delta) {
      this.#panImage(delta.map((value) => -3 * value));
    } else if (event.key === " ") {
      this.#isSpacePressed = true;
    } else if (event.key === "Enter" && this.isToolActive) {
      if (!event.repeat) this.#activateTool(this.#crosshairPosition);
    } else return;
    event.preventDefault();
  }

  /** By keyboard, a box or a stroke takes one activation to start and another to finish. */
  #activateTool(position) {
    if (this.#draftCorners) this.#finishDraftBox(true);
    else if (this.#state.mode === "box") this.#updateDraftBox(position);
    else if (this.isBrushActive) {
      const isStarted = Boolean(this.#draftStroke);
      this.#updateDraftStroke(position, isStarted);
      if (isStarted) this.#finishDraftStroke(true);
    } else this.#emitClick(position);
  }
}
