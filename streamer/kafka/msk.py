"""Amazon MSK's IAM authentication. The client asks for each token on a thread of its own, so idle ones renew too."""

from collections.abc import Callable

from streamer.errors import Stop

PROPERTIES = {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER"}


def token_callback(region: str, role_arn: str | None) -> Callable[[str], tuple[str, float]]:
    """It is tried once here, since the client would report missing credentials only as a time-out."""
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider as signer  # noqa: N813
    except ImportError:
        raise Stop(
            "kafka.aws_region needs AWS's signer. Install streamer with its extra: pip install '.[msk]'"
        ) from None

    def token(_: str) -> tuple[str, float]:
        if role_arn:
            signed, expiry_ms = signer.generate_auth_token_from_role_arn(region, role_arn)
        else:
            signed, expiry_ms = signer.generate_auth_token(region)
        return signed, expiry_ms / 1000

    try:
        token("")
    except Exception as error:  # with no credentials, the signer fails on a None
        raise Stop(
            f"cannot sign in to MSK ({type(error).__name__}). Give this process AWS credentials, through its role or "
            "AWS_PROFILE, and check kafka.aws_role_arn."
        ) from None
    return token
