# `make rpm` gives it the staged files. They are built and stripped, perhaps for another processor.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global _binary_payload w6.gzdio

Name: holdfast
Version: %{holdfast_version}
Release: 1
Summary: CNI plugins that survive crashes, reloads and reboots
License: MIT
AutoReqProv: no
Recommends: iptables

%description
Drop-in replacements for all eighteen reference CNI plugins that keep a journal
of what they did, the checkpoint plugin, and the holdfast command, which
diagnoses and repairs container networking.

%install
cp -a %{staged}/. %{buildroot}
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions
install -Dm644 %{licence} %{buildroot}/usr/share/licenses/holdfast/LICENSE

%files
/usr/bin/holdfast
/usr/libexec/holdfast
/usr/lib/systemd/system/holdfast-*
/usr/share/bash-completion/completions/holdfast
/usr/share/fish/vendor_completions.d/holdfast.fish
/usr/share/holdfast
/usr/share/zsh/site-functions/_holdfast
%doc /usr/share/man/man1/holdfast.1.gz
%license /usr/share/licenses/holdfast

%post
/usr/libexec/holdfast/holdfast install || exit
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload
  systemctl try-restart holdfast-watch.service holdfast-dhcp.service
fi

%preun
[ "$1" = 0 ] || exit 0
if [ -d /run/systemd/system ]; then
  systemctl --quiet disable --now holdfast-watch.service holdfast-dhcp.socket holdfast-dhcp.service
fi
# The plugins need nothing else of this package, so a refusal leaves the node working.
/usr/libexec/holdfast/holdfast uninstall ||
  echo "holdfast: to finish, install this package again, see to the above, and remove it" >&2

%postun
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload
fi

# rpm has no diversions. Another package, such as kubernetes-cni, overwrites our plugins when it is
# upgraded and deletes them when it is removed, so they are installed again straight afterwards.
%filetriggerin -- /opt/cni/bin/
cat > /dev/null
/usr/libexec/holdfast/holdfast install

%filetriggerpostun -- /opt/cni/bin/
cat > /dev/null
[ ! -x /usr/libexec/holdfast/holdfast ] || /usr/libexec/holdfast/holdfast install
