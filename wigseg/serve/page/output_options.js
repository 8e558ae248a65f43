// The form of output options, which apply to every image and are remembered across reloads.

const STORAGE_KEY = "outputOptions";

export class OutputForm {
  #form;
  /** The API's output fields, without those that have their default value. It keeps the last valid input. */
  options = {};

  constructor(form, onChange) {
    this.#form = form;
    this.#restoreValues();
    this.#readOptions();
    const handleInput = () => {
      this.#readOptions();
      this.#saveValues();
      onChange();
    };
    // A number is read only when it is complete: each of its prefixes would be a request.
    form.oninput = ({ target }) => target.type === "number" || handleInput();
    form.onchange = ({ target }) => target.type === "number" && target.reportValidity() && handleInput();
    form.onsubmit = (event) => event.preventDefault();
  }

  #saveValues() {
    try {
      localStorage.setItem(STORAGE_KEY, new URLSearchParams(new FormData(this.#form)));
    } catch {
      // Storage is disabled, which the status bar reports for the images.
    }
  }

  #restoreValues() {
    try {
      for (const [name, value] of new URLSearchParams(localStorage.getItem(STORAGE_KEY) ?? "")) {
        const field = this.#form.elements[name];
        if (field) field[field.type === "checkbox" ? "checked" : "value"] = value;
      }
    } catch {
      // As above.
    }
  }

  #readOptions() {
    const { background, color, type, crop, margin, canvas, width, height, shadow, metadata } = this.#form.elements;
    if (type.value === "jpeg" && !background.value) background.value = "white";
    background[0].disabled = type.value === "jpeg";
    const isCropped = crop.checked || Boolean(canvas.value);
    crop.closest(".row").hidden = Boolean(canvas.value); // A canvas always crops.
    color.closest(".row").hidden = background.value !== "color";
    width.closest(".row").hidden = canvas.value !== "custom";
    margin.closest(".row").hidden = !isCropped;
    for (const field of [margin, width, height]) {
      if (field.checkValidity()) field.defaultValue = field.value;
      else field.value = field.defaultValue;
    }
    const options = {
      background: background.value === "color" ? color.value : background.value,
      crop: isCropped && `${margin.valueAsNumber}%`,
      size: canvas.value === "custom" ? `${width.valueAsNumber}x${height.valueAsNumber}` : canvas.value,
      shadow: shadow.value,
      keep_metadata: metadata.checked,
      type: type.value !== "png" && type.value,
    };
    this.options = Object.fromEntries(Object.entries(options).filter(([, value]) => value));
  }
}
