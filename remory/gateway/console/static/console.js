// Every page works without this. It shows that something is loading, and keeps unfinished jobs fresh.
"use strict";

const REFRESH_MS = 3000;

function setBusy(isBusy) {
  document.body.classList.toggle("busy", isBusy);
}

async function fetchPart(address, id) {
  const reply = await fetch(address);
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  const part = reply.ok && page.getElementById(id);
  if (!part) {
    throw new Error(`the gateway answered ${reply.status}`);
  }
  return part;
}

async function loadInto(placeholder) {
  const fallback = [...placeholder.childNodes];
  placeholder.classList.add("loading");
  placeholder.textContent = "Asking the engine…";
  try {
    const part = await fetchPart(placeholder.dataset.load, placeholder.id);
    placeholder.replaceChildren(...part.childNodes);
  } catch (error) {
    placeholder.replaceChildren(`That failed: ${error.message}. `, ...fallback);
  }
  placeholder.classList.remove("loading");
}

async function refreshWhileUnfinished() {
  const main = document.getElementById("main");
  while (main.querySelector("[data-unfinished]")) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
    const fresh = document.hidden ? null : await fetchPart(location.href, "main").catch(() => null);
    // Replacing the page would take the keyboard's place and any selection with it.
    const isInUse = main.contains(document.activeElement) || !getSelection().isCollapsed;
    if (fresh && !isInUse) {
      main.replaceChildren(...fresh.childNodes);
    }
  }
}

document.addEventListener("click", (event) => {
  const address = event.target.closest("a")?.getAttribute("href");
  const opensElsewhere = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  if (address?.startsWith("/") && !opensElsewhere) {
    setBusy(true);
  }
});
document.addEventListener("submit", (event) => setBusy(!("download" in event.target.dataset)));
window.addEventListener("pageshow", () => setBusy(false));

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input")) {
    event.preventDefault();
    search.focus();
  }
});

document.querySelectorAll("[data-load]").forEach(loadInto);
refreshWhileUnfinished();
