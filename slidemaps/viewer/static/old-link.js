// Redirect an expired link to the running viewer, preserving the URL hash.

const redirectTo = (url) => location.replace(url.split("#")[0] + location.hash);

document.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  const url = document.querySelector("input").value;
  if (/^https?:/.test(url)) redirectTo(url);
};

// Skip the form if this browser has already opened the new URL.
const storedUrl = localStorage.getItem("address");
if (storedUrl && (await fetch(storedUrl)).ok) redirectTo(storedUrl);
