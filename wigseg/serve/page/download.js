// Downloads of a single result, or of a ZIP archive of several.

const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, value) => {
  for (let bit = 0; bit < 8; bit++) value = value & 1 ? 0xedb88320 ^ (value >>> 1) : value >>> 1;
  return value;
});
const UTF8_NAME_FLAG = 0x0800;
const MAX_ARCHIVE_BYTES = 2 ** 31; // Without ZIP64, the format's limit is 4 GiB.
const EXTENSIONS = { png: "png", webp: "webp", jpeg: "jpg", tiff: "tif" };

function computeCrc32(bytes) {
  let crc = -1;
  for (let index = 0; index < bytes.length; index++) crc = CRC_TABLE[(crc ^ bytes[index]) & 255] ^ (crc >>> 8);
  return ~crc;
}

const packU16 = (value) => [value & 255, (value >>> 8) & 255];
const packU32 = (value) => [...packU16(value), ...packU16(value >>> 16)];
const packRecord = (...fields) => Uint8Array.from(fields.flat(Infinity));

function packDosTimestamp(date) {
  return [
    packU16((date.getHours() << 11) | (date.getMinutes() << 5)),
    packU16(((date.getFullYear() - 1980) << 9) | ((date.getMonth() + 1) << 5) | date.getDate()),
  ];
}

export function downloadBlob(blob, name) {
  const url = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

/** Return a portable file name for the result of `file` that is not in `usedNames`, and add it to that set. */
export function allocateResultName(file, type, usedNames) {
  const stem = file.name.replace(/\.[^.]*$/, "").replace(/[\p{Cc}\p{Bidi_Control}<>:"/\\|?*]/gu, "_");
  for (let number = 1; ; number++) {
    const name = `${stem}-cutout${number > 1 ? `-${number}` : ""}.${EXTENSIONS[type ?? "png"]}`;
    const key = name.normalize().toLowerCase();
    if (!usedNames.has(key)) {
      usedNames.add(key);
      return name;
    }
  }
}

/** Stores entries uncompressed, since images are already compressed. Starts a new archive every 2 GiB. */
export class ZipWriter {
  #chunks = [];
  #centralDirectory = [];
  #offset = 0;

  constructor(name) {
    this.name = name;
  }

  async addFile(name, blob) {
    if (this.#offset + blob.size > MAX_ARCHIVE_BYTES) this.downloadArchive();
    const nameBytes = [...new TextEncoder().encode(name)];
    const crc = computeCrc32(new Uint8Array(await blob.arrayBuffer()));
    const commonFields = [
      [20, UTF8_NAME_FLAG, 0].map(packU16), // Required version, flags, compression method.
      packDosTimestamp(new Date()),
      [crc, blob.size, blob.size].map(packU32),
      [nameBytes.length, 0].map(packU16),
    ];
    const header = packRecord(packU32(0x04034b50), commonFields, nameBytes);
    const unusedFields = Array(10).fill(0); // Comment length, disk number and file attributes.
    this.#centralDirectory.push(
      packRecord(packU32(0x02014b50), packU16(20), commonFields, unusedFields, packU32(this.#offset), nameBytes),
    );
    this.#chunks.push(header, blob);
    this.#offset += header.length + blob.size;
  }

  downloadArchive() {
    if (!this.#chunks.length) return;
    const [directory, entryCount] = [new Blob(this.#centralDirectory), packU16(this.#centralDirectory.length)];
    const directoryExtent = [directory.size, this.#offset].map(packU32);
    const endRecord = packRecord(packU32(0x06054b50), packU32(0), entryCount, entryCount, directoryExtent, packU16(0));
    downloadBlob(new Blob([...this.#chunks, directory, endRecord], { type: "application/zip" }), this.name);
    [this.#chunks, this.#centralDirectory, this.#offset] = [[], [], 0];
  }
}
