// Packs files into a ZIP archive, uncompressed. The result refers to them, and holds no copy.

export const MAX_FILES = 65534;
const UTF8_NAMES = 0x800;
const FIRST_DATE = 0x21; // 1980-01-01.

const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, byte) => {
  for (let bit = 0; bit < 8; bit++) byte = byte & 1 ? 0xedb88320 ^ (byte >>> 1) : byte >>> 1;
  return byte;
});

async function crc32(file) {
  let crc = -1;
  const reader = file.stream().getReader();
  for (let chunk; (chunk = (await reader.read()).value); ) {
    for (let n = 0; n < chunk.length; n++) crc = CRC_TABLE[(crc ^ chunk[n]) & 255] ^ (crc >>> 8);
  }
  return ~crc;
}

// Little-endian numbers of two and four bytes.
const two = (number) => [number & 255, (number >>> 8) & 255];
const four = (number) => [...two(number), ...two(number >>> 16)];
const bytes = (...fields) => Uint8Array.from(fields.flat());

// `entries` are pairs of a path and a file.
export async function zip(entries, name) {
  const [contents, directory] = [[], []];
  let offset = 0;
  for (const [path, file] of entries) {
    const text = [...new TextEncoder().encode(path)];
    const shared = [
      [20, UTF8_NAMES, 0, 0, FIRST_DATE].flatMap(two),
      [await crc32(file), file.size, file.size].flatMap(four),
      [text.length, 0].flatMap(two),
    ].flat();
    const header = bytes(four(0x04034b50), shared, text);
    directory.push(bytes(four(0x02014b50), two(20), shared, Array(10).fill(0), four(offset), text));
    contents.push(header, file);
    offset += header.length + file.size;
  }
  const [count, size] = [two(entries.length), directory.reduce((sum, d) => sum + d.length, 0)];
  const end = bytes(four(0x06054b50), four(0), count, count, four(size), four(offset), two(0));
  return new File([...contents, ...directory, end], `${name}.zip`);
}
