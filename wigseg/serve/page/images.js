// Loading blobs as images.

const JPEG_SIGNATURE = 0xffd8;
const APP1_MARKER = 0xffe1; // EXIF and XMP.
const START_OF_SCAN_MARKER = 0xffda;
const MAX_JPEG_HEADER_BYTES = 2 ** 20;

/** Load `blob` as an image, and return it with an object URL and its size. */
export async function loadImage(blob) {
  const image = new Image();
  const url = URL.createObjectURL(blob);
  await new Promise((resolve, reject) => {
    image.onload = resolve;
    image.onerror = () => {
      URL.revokeObjectURL(url);
      reject(new Error("This browser cannot decode the image. It may exceed the browser's size limit."));
    };
    image.src = url;
  });
  return { blob, url, width: image.naturalWidth, height: image.naturalHeight };
}

/** An APP1 segment with one tag, 0x0112, in big-endian TIFF. */
function buildExifSegment(orientation) {
  const tiff = [0x4d, 0x4d, 0, 42, 0, 0, 0, 8, 0, 1, 0x01, 0x12, 0, 3, 0, 0, 0, 1, 0, orientation, 0, 0, 0, 0, 0, 0];
  return Uint8Array.of(0xff, 0xe1, 0, 8 + tiff.length, ...new TextEncoder().encode("Exif\0\0"), ...tiff);
}

/**
 * Load a JPEG `file` with the `orientation` that the server read, or return null for any other content.
 * Browsers ignore XMP, and differ on invalid EXIF, so both are replaced.
 */
export async function loadOrientedJpeg(file, orientation) {
  try {
    const header = new DataView(await file.slice(0, MAX_JPEG_HEADER_BYTES).arrayBuffer());
    if (header.getUint16(0) !== JPEG_SIGNATURE) return null;
    const parts = [file.slice(0, 2), buildExifSegment(orientation)];
    let offset = 2;
    for (let marker; (marker = header.getUint16(offset)) !== START_OF_SCAN_MARKER; ) {
      if (marker < 0xffc0 || marker === 0xffff) return null; // Padding between segments.
      const end = offset + 2 + header.getUint16(offset + 2);
      if (marker !== APP1_MARKER) parts.push(file.slice(offset, end));
      offset = end;
    }
    return await loadImage(new Blob([...parts, file.slice(offset)], { type: "image/jpeg" }));
  } catch {
    return null;
  }
}
