// The undo history of one image. An edit is an immutable { model, box, phrase, corrections }, from which
// the server computes the mask. Only `corrections` is required.

const keysByEdit = new WeakMap();

/** Equal edits have equal keys. */
export function getEditKey(edit) {
  const { model, box, phrase, corrections } = edit;
  if (!keysByEdit.has(edit)) keysByEdit.set(edit, JSON.stringify([model, box, phrase, corrections]));
  return keysByEdit.get(edit);
}

export const isAutomatic = ({ box, phrase, corrections }) => !box && !phrase && !corrections.length;

export class EditHistory {
  constructor({ edits, index }) {
    this.edits = edits;
    this.index = index;
  }

  get current() {
    return this.edits[this.index];
  }

  /** `offset` is -1 for undo and 1 for redo. */
  canMove(offset) {
    return this.index + offset in this.edits;
  }

  moveBy(offset) {
    if (this.canMove(offset)) this.index += offset;
  }

  pushEdit(edit) {
    if (getEditKey(edit) !== getEditKey(this.current)) this.edits.splice(++this.index, Infinity, edit);
  }

  /** Make `edit` the current one. Later edits stay available for redo. */
  revertTo(edit) {
    const index = this.edits.findLastIndex((other) => getEditKey(other) === getEditKey(edit));
    if (index < 0) this.pushEdit(edit);
    else this.index = index;
  }
}
