"""The controller manager's signer for kubernetes.io/kubelet-serving, with a CA of its own."""

from cloudcore.trust.certificates import Authority, key_pem
from lab.process import Process
from lab.programs import program

SIGNER = "kubernetes.io/kubelet-serving"
CSR = "CertificateSigningRequest"


def write_signing_ca(folder):
    """Returns the CA's certificate file, and the controller manager's flags that make it sign."""
    authority, certificate, key = Authority.generate(), folder / "signer.crt", folder / "signer.key"
    certificate.write_bytes(authority.bundle)
    key.write_bytes(key_pem(authority.key))
    prefix = "--cluster-signing-kubelet-serving"
    return certificate, [f"{prefix}-cert-file={certificate}", f"{prefix}-key-file={key}"]


def signing_controller(cluster, folder, *flags):
    return controller_manager(cluster, folder, "csrsigning", *flags)


def controller_manager(cluster, folder, controller, *flags):
    """It runs no other controller."""
    own_flags = [f"--kubeconfig={cluster.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
    command = [program("kube-controller-manager"), *own_flags, f"--controllers={controller}", *flags]
    return Process(command, folder / f"{controller}.log")
