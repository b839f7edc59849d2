// Conveniences for the forms, which also work without them.

function on(type, selector, handle) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest(selector);
    if (element) handle(element);
  });
}

on("change", "input[type=file]", (input) => {
  const limit = Number(input.dataset.maxBytes);
  const message = `A file is at most ${limit.toLocaleString("en-US")} bytes: split it.`;
  input.setCustomValidity(input.files[0]?.size > limit ? message : "");
  input.form.requestSubmit();
});

on("submit", "form", (form) => form.classList.add("sending"));
addEventListener("pageshow", () => document.querySelector(".sending")?.classList.remove("sending"));

on("click", "[data-insert]", (chip) => {
  const field = document.getElementById(chip.dataset.insert);
  field.setRangeText(chip.textContent, field.selectionStart, field.selectionEnd, "end");
  field.focus();
});

on("input", "[data-checks]", (field) => {
  document.getElementById(field.dataset.checks).checked = true;
});

on("click", "[data-copy]", async (button) => {
  const source = document.getElementById(button.dataset.copy);
  getSelection().selectAllChildren(source);
  if (!navigator.clipboard) return; // Without HTTPS, the text is only selected.
  await navigator.clipboard.writeText(source.textContent);
  button.lastElementChild.textContent = "Copied";
});
