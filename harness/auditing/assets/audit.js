for (const button of document.querySelectorAll(".copy > button")) {
  button.addEventListener("click", async () => {
    const text = button.previousElementSibling;
    // Where there is no clipboard, the selection is left for the reader to copy.
    getSelection().selectAllChildren(text);
    const copied = await navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
    button.textContent = copied || document.execCommand("copy") ? "Copied" : "Selected";
  });
}
