// Sends the upload form as soon as something is chosen. The server takes one file, so several
// files, or a folder, go as one ZIP archive.

import { MAX_FILES, zip } from "./zip.js";

const input = document.querySelector("input[type=file]");
const maxBytes = Number(input.dataset.maxBytes);

// `found` gives pairs of a path and a file.
async function send(found) {
  input.form.classList.add("sending");
  const problem = await choose(found).catch((error) => `A file cannot be read: ${error.message}`);
  input.form.classList.remove("sending");
  input.setCustomValidity(problem ?? "");
  input.form.requestSubmit();
}

// Puts the one file to upload in the form, or returns why there is none.
async function choose(found) {
  const entries = await found;
  const size = entries.reduce((sum, [, file]) => sum + file.size, 0);
  const limit = `${maxBytes.toLocaleString("en-US")} bytes in ${MAX_FILES.toLocaleString("en-US")} files`;
  if (size > maxBytes || entries.length > MAX_FILES) return `An upload is at most ${limit}: split it.`;
  if (!entries.length) return "Choose a file, or a folder that is not empty.";
  const chosen = new DataTransfer();
  chosen.items.add(entries.length === 1 ? entries[0][1] : await pack(entries));
  input.files = chosen.files;
}

function pack(entries) {
  const [folder] = entries[0][0].split("/");
  if (!entries.every(([path]) => path.startsWith(`${folder}/`))) return zip(entries, "files");
  return zip(entries.map(([path, file]) => [path.slice(folder.length + 1), file]), folder);
}

async function filesIn(entry) {
  const call = (object, method) => new Promise((done, fail) => object[method](done, fail));
  if (entry.isFile) return [[entry.fullPath.slice(1), await call(entry, "file")]];
  const [reader, found] = [entry.createReader(), []];
  for (let some; (some = await call(reader, "readEntries")).length; ) {
    found.push(await Promise.all(some.map(filesIn)));
  }
  return found.flat(2);
}

const folderInput = Object.assign(document.createElement("input"), { type: "file", webkitdirectory: true });
const sendChosen = ({ files }) => send([...files].map((file) => [file.webkitRelativePath || file.name, file]));
for (const each of [input, folderInput]) each.addEventListener("change", () => sendChosen(each));
if (input.files.length) sendChosen(input); // Chosen before this script had loaded.

input.multiple = true;
input.addEventListener("drop", (event) => {
  const dropped = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry());
  if (!dropped.some((entry) => entry?.isDirectory)) return;
  event.preventDefault();
  send(Promise.all(dropped.filter(Boolean).map(filesIn)).then((lists) => lists.flat()));
});

const button = document.getElementById("choose-folder");
button.hidden = false;
button.addEventListener("click", () => folderInput.click());
